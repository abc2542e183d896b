// The native module, and its part for manifests and value types. Those cross as JSON text or as tuples;
// the package makes Python values of them.
#include "statecache/manifest.h"
#include "statecache/value_json.h"
#include "support.h"

namespace statecache::python {
namespace {

nb::tuple size_fields(const PayloadSize& size) {
  return nb::make_tuple(size.raw_bytes, size.stored_bytes);
}

nb::list tensor_fields(const Manifest& manifest) {
  nb::list tensors;
  for (const TensorSpec& spec : manifest.tensors()) {
    nb::list axes;
    for (const StateTensorDimension axis : spec.shape) {
      axes.append(to_json(axis));
    }
    const auto& type = spec.storage.type;
    tensors.append(
        nb::make_tuple(spec.name, to_str(to_string(spec.role)), to_str(to_string(spec.dtype)), axes,
                       to_str(type ? to_string(*type) : ""),
                       nb::make_tuple(spec.storage.allows_overflow, spec.window, spec.optional,
                                      spec.due_at_tokens, spec.storage.transform, spec.storage.max_error)));
  }
  return tensors;
}

void bind_manifest(nb::module_& module) {
  nb::class_<Manifest>(module, "Manifest")
      .def_static("parse",
                  [](const nb::bytes& json) {
                    const std::string text = from_bytes(json);
                    return unwrap(without_gil([&] { return Manifest::parse(text); }));
                  })
      .def("to_json", &Manifest::to_json)
      .def("id", [](const Manifest& self) { return to_hex(self.id()); })
      .def("tensors", tensor_fields)
      .def("find_tensor",
           [](const Manifest& self, const std::string& name) { return unwrap(self.find_tensor(name)); })
      .def("shape", [](const Manifest& self, const std::string& name,
                       uint64_t tokens) { return self.shape(unwrap(self.find_tensor(name)), tokens); })
      .def("size",
           [](const Manifest& self, uint64_t tokens) { return size_fields(unwrap(self.size(tokens))); })
      .def("peak_size",
           [](const Manifest& self, const RequestFields& request) {
             return size_fields(unwrap(without_gil([&] { return self.peak_size(to_request(request)); })));
           })
      .def("diff", [](const Manifest& self, const Manifest& other) {
        nb::list differences;
        for (const ManifestDifference& each : diff(self, other)) {
          differences.append(nb::make_tuple(each.field, each.left, each.right));
        }
        return differences;
      });
}

template <class Value>
Value parse_value(const std::string& json) {
  return unwrap(from_json<Value>(json));
}

// Checks JSON text, and gives it in its one standard spelling.
template <class Value>
std::string respell(const std::string& json) {
  return to_json(parse_value<Value>(json));
}

void bind_values(nb::module_& module) {
  module.def("respell_dimension", respell<StateTensorDimension>);
  module.def("respell_cache_type", respell<CacheQuantType>);
  module.def("respell_formats", respell<LinearFormats>);
  module.def("respell_point", respell<ObservationPoint>);
  module.def("extent", [](const std::string& dimension, uint32_t batch, uint64_t tokens) {
    return parse_value<StateTensorDimension>(dimension).extent(batch, tokens);
  });
  module.def("cache_type_fields", [](const std::string& name) {
    const CacheQuantType type = unwrap(CacheQuantType::parse(name));
    return nb::make_tuple(type.to_u8(), type.group_values(), type.group_bytes());
  });

  nb::class_<ServePrecision>(module, "Precision")
      .def_static("parse", parse_value<ServePrecision>)
      .def("to_json", [](const ServePrecision& self) { return to_json(self); })
      .def("formats_for", [](const ServePrecision& self, const std::string& name) {
        const auto formats = self.formats_for(name);
        return formats ? std::optional(to_json(*formats)) : std::nullopt;
      });

  module.def("validate_request",
             [](const RequestFields& request) { unwrap(to_request(request).validate()); });
  module.def("resolve", [](const RequestFields& request, const std::string& point, const std::string& phase,
                           uint64_t prediction) {
    return unwrap(to_request(request).resolve(parse_value<ObservationPoint>(point),
                                              parse_value<CapturePhase>(phase), prediction));
  });
  module.def("validate_actual", [](const RequestFields& request, const std::string& point,
                                   const std::string& phase, uint64_t prediction, const Shape& actual) {
    unwrap(to_request(request).validate_actual(parse_value<ObservationPoint>(point),
                                               parse_value<CapturePhase>(phase), prediction, actual));
  });
}

}  // namespace
}  // namespace statecache::python

NB_MODULE(_native, module) {
  // Objects that a daemon thread holds at exit are no leak.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = STATECACHE_VERSION;
  statecache::python::bind_manifest(module);
  statecache::python::bind_values(module);
  statecache::python::bind_client(module);
  statecache::python::bind_stored(module);
}
