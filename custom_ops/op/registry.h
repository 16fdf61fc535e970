// The table of our ops, with one entry for each form and each of its derivatives.
#pragma once

#include <deque>

#include "op/register.h"

namespace paddle_ext {

struct Entry {
  std::string name;
  int order;  // 0 for the op `name` itself, 1 for its gradient and 2 for its second derivative.
  Op op;
  Op declared;  // `op` with Paddle's names for the inputs and outputs.
  registration::Slot slot;
};

std::deque<Entry>& Entries();

// Adds an entry, with the next of the site's slots.
void AddToTable(registration::Site& site, const std::string& name, int order, const Op& op,
                const Op& declared);

// Called for each new entry. binding/paddle_table.cc defines it.
void DeclareToPaddle(const Entry& entry);

// The op of order 0 with this name, or null.
const Op* FindOp(std::string_view name);
std::vector<std::string> OpNames();

}  // namespace paddle_ext
