// Errors, the GIL and arguments: what every binding needs.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "statecache/capture_shape.h"
#include "statecache/client.h"
#include "statecache/error.h"

namespace statecache::python {

namespace nb = nanobind;

inline nb::str to_str(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace");
  if (decoded == nullptr) {
    throw nb::python_error();
  }
  return nb::steal<nb::str>(decoded);
}

inline std::string from_bytes(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

template <class... Args>
[[noreturn]] void raise_from(const char* factory, Args&&... args) {
  const nb::object error =
      nb::module_::import_("statecache._errors").attr(factory)(std::forward<Args>(args)...);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

[[noreturn]] inline void raise_error(const Error& error) {
  raise_from("error_of", to_str(to_string(error.code)), to_str(error.message));
}

[[noreturn]] inline void raise_error(const CaptureError& error) {
  raise_from("capture_error_of", static_cast<int>(error.kind), to_str(error.message), error.axis);
}

// The value, or else the error as a Python exception.
template <class T, class E>
T unwrap(Result<T, E> result) {
  if (!result) {
    raise_error(result.error());
  }
  if constexpr (!std::is_void_v<T>) {
    return *std::move(result);
  }
}

// Python before 3.14 ends a thread that wants the GIL during shutdown with pthread_exit, and unwinding C++
// frames that way aborts the process. Such a thread sleeps here instead. `body` must not throw.
template <class Body>
void sleep_if_ended(const Body& body) {
  struct Sleeper {
    bool is_unwinding = true;
    ~Sleeper() {
      while (is_unwinding) {
        ::pause();
      }
    }
  } sleeper;
  body();
  sleeper.is_unwinding = false;
}

template <class Function>
auto without_gil(const Function& function) {
  struct Released {
    PyThreadState* thread = PyEval_SaveThread();
    ~Released() {
      sleep_if_ended([&] { PyEval_RestoreThread(thread); });
    }
  } const released;
  return function();
}

// Calls into Python from any thread, one call at a time, and keeps the exception that ended a call.
class Callbacks {
 public:
  // Throws if the function raises, which stops the library's call.
  template <class MakeArguments>
  void call(nb::handle function, const MakeArguments& make_arguments) {
    struct Held {
      PyGILState_STATE state{};
      Held() {
        sleep_if_ended([&] { state = PyGILState_Ensure(); });
      }
      ~Held() {
        sleep_if_ended([&] { PyGILState_Release(state); });
      }
    } const held;
    try {
      const nb::tuple arguments = make_arguments();
      nb::object result;
      sleep_if_ended([&] { result = nb::steal(PyObject_CallObject(function.ptr(), arguments.ptr())); });
      if (!result.is_valid()) {
        throw nb::python_error();
      }
    } catch (const nb::python_error&) {
      raised_ = std::current_exception();
      throw std::exception();
    }
  }

  // Raises a callback's own exception in preference to the error that it caused.
  void finish(Status status) const {
    if (raised_) {
      std::rethrow_exception(raised_);
    }
    unwrap(std::move(status));
  }

 private:
  std::exception_ptr raised_;
};

// batch, prompt_tokens and max_predictions.
using RequestFields = std::tuple<uint64_t, uint64_t, uint64_t>;

inline CaptureRequestShape to_request(const RequestFields& fields) {
  const auto [batch, prompt_tokens, max_predictions] = fields;
  return {batch, prompt_tokens, max_predictions};
}

// Takes (part, begin_token, end_token, threads, timeout).
ReadOptions to_read_options(const nb::tuple& fields);

void bind_client(nb::module_& module);
void bind_stored(nb::module_& module);

}  // namespace statecache::python
