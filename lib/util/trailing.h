// A last field that is left out while it has its default value, so that a message or a record without it
// keeps its earlier encoding.
#pragma once

namespace statecache::util {

template <class T>
struct Trailing {
  T& value;
};
template <class T>
Trailing(T&) -> Trailing<T>;

}  // namespace statecache::util
