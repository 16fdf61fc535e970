#pragma once
#include <cstdlib>
inline int Tune(const char* name, int fallback) {
  const char* v = std::getenv(name);
  return v && *v ? std::atoi(v) : fallback;
}
