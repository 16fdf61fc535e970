#include "op/registry.h"

#include <algorithm>
#include <map>

namespace paddle_ext {
namespace {

// Adds the op's names to the vocabulary of its file. The op must never move afterwards.
void ShareVocabulary(Op& op, const char* file) {
  static std::map<std::string, Vocabulary> by_file;
  Vocabulary& names = by_file[file];
  const auto add = [&](std::string_view name) {
    if (!std::count(names.begin(), names.end(), name)) names.push_back(name);
  };
  for (const Input& input : op.inputs) add(input.name);
  for (const Attr& attr : op.attrs) add(attr.name);
  for (const std::string& output : op.outputs) add(output);
  op.vocabulary = &names;
}

}  // namespace

std::deque<Entry>& Entries() {
  static std::deque<Entry> entries;
  return entries;
}

void AddToTable(registration::Site& site, const std::string& name, int order, const Op& op,
                const Op& declared) {
  Entry& entry = Entries().emplace_back(Entry{name, order, op, declared, site.slots.back()});
  site.slots.pop_back();
  ShareVocabulary(entry.op, site.file);
  *entry.slot.op = &entry.op;
  DeclareToPaddle(entry);
}

const Op* FindOp(std::string_view name) {
  for (const Entry& entry : Entries()) {
    if (entry.order == 0 && entry.name == name) return &entry.op;
  }
  return nullptr;
}

std::vector<std::string> OpNames() {
  std::vector<std::string> names;
  for (const Entry& entry : Entries()) {
    if (entry.order == 0) names.push_back(entry.name);
  }
  return names;
}

}  // namespace paddle_ext
