// What the parts of the first release's C++ program share. It includes public headers alone.
#pragma once

#include <statecache/error.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <string_view>
#include <utility>

#define CHECK(...) check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

inline void check(bool holds, std::string_view text, const char* file, int line) {
  if (!holds) {
    std::cerr << file << ":" << line << ": failed: " << text << "\n";
    std::exit(1);
  }
}

template <class T, class E>
T must(statecache::Result<T, E> result, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  check(result.has_value(), result ? "" : result.error().message, file, line);
  return std::move(result).value();
}

template <class T>
bool fails(const statecache::Result<T>& result, statecache::ErrorCode code) {
  return !result && result.error().code == code && !result.error().message.empty();
}

void use_values();
void use_manifests();
void use_store(const std::string& socket, const std::string& admin_socket);
void use_llama(const std::string& socket);
