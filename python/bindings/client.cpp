// The native module's part for the client, captures and admin commands. The package checks the arguments,
// keeps the memory behind each address alive, and gives a Put or a Capture to one thread at a time.
#include "statecache/client.h"

#include <cstring>
#include <deque>

#include "statecache/admin.h"
#include "statecache/capture.h"
#include "support.h"

namespace statecache::python {
namespace {

using std::chrono::milliseconds;
using Milliseconds = std::optional<int64_t>;

Timeout to_timeout(Milliseconds time) {
  return time ? Timeout(*time) : std::nullopt;
}

std::vector<uint32_t> to_numbers(nb::handle packed) {
  const auto bytes = nb::cast<nb::bytes>(packed);
  std::vector<uint32_t> numbers(bytes.size() / sizeof(uint32_t));
  if (!numbers.empty()) {
    std::memcpy(numbers.data(), bytes.data(), numbers.size() * sizeof(uint32_t));
  }
  return numbers;
}

// Takes (packed sequences, salt, marks).
Prompt to_prompt(const nb::tuple& fields) {
  Prompt prompt;
  for (const nb::handle sequence : fields[0]) {
    prompt.tokens.push_back(to_numbers(sequence));
  }
  prompt.salt = from_bytes(nb::cast<nb::bytes>(fields[1]));
  for (const nb::handle mark : fields[2]) {
    prompt.marks.push_back(
        {nb::cast<uint64_t>(mark[0]), nb::cast<uint64_t>(mark[1]), from_bytes(nb::cast<nb::bytes>(mark[2]))});
  }
  return prompt;
}

// Takes a list of (name, address, dtype, shape, strides, first_row, paging).
template <class Memory>
class Views {
 public:
  explicit Views(const nb::list& list) {
    for (const nb::handle fields : list) {
      TensorView<Memory>& view = views_.emplace_back();
      view.name = nb::cast<std::string>(fields[0]);
      view.data = reinterpret_cast<Memory*>(nb::cast<uintptr_t>(fields[1]));
      view.dtype = unwrap(parse_dtype(nb::cast<std::string>(fields[2])));
      view.shape = nb::cast<Shape>(fields[3]);
      view.strides = nb::cast<std::vector<int64_t>>(fields[4]);
      view.first_row = nb::cast<std::optional<uint64_t>>(fields[5]);
      if (const nb::object paging = fields[6]; !paging.is_none()) {
        view.paging = Paging{nb::cast<uint32_t>(paging[0]), nb::cast<int64_t>(paging[1]),
                             page_tables_.emplace_back(to_numbers(paging[2]))};
      }
    }
  }

  std::span<const TensorView<Memory>> get() const { return views_; }

 private:
  std::vector<TensorView<Memory>> views_;
  std::vector<std::vector<uint32_t>> page_tables_;
};

using Sources = Views<const void>;
using Buffers = Views<void>;

nb::tuple match_fields(const Match& match) {
  return nb::make_tuple(match.tokens, match.matched_tokens, to_str(to_string(match.reason)),
                        to_hex(match.prefix_id));
}

nb::tuple put_fields(const PutResult& result) {
  return nb::make_tuple(result.tokens, result.reused_tokens, result.sent_bytes, result.stored_bytes,
                        result.exact_segments);
}

void read_buffers(const Hit& hit, const nb::list& list, const nb::tuple& fields, nb::handle on_tensor) {
  const Buffers buffers(list);
  Callbacks callbacks;
  ReadOptions options = to_read_options(fields);
  if (!on_tensor.is_none()) {
    options.on_tensor = [&](size_t index) {
      callbacks.call(on_tensor, [&] { return nb::make_tuple(index); });
    };
  }
  callbacks.finish(without_gil([&] { return hit.read(buffers.get(), options); }));
}

void read_segments(const Hit& hit, const std::vector<std::string>& names, const nb::tuple& fields,
                   bool packed, nb::handle on_segment) {
  ReadOptions options = to_read_options(fields);
  options.packed = packed;
  Callbacks callbacks;
  const auto pass_on = [&](const StoredSegment& segment) {
    callbacks.call(on_segment, [&] {
      return nb::make_tuple(
          to_str(segment.tensor), segment.first_row, segment.rows, segment.first_value, segment.values,
          to_str(segment.type ? to_string(*segment.type) : ""),
          nb::bytes(segment.bytes.data(), segment.bytes.size()), to_str(to_string(segment.transform)),
          nb::bytes(segment.parameters.data(), segment.parameters.size()), segment.is_packed);
    });
  };
  callbacks.finish(without_gil([&] { return hit.read_stored(names, pass_on, options); }));
}

void bind_hit(nb::module_& module) {
  nb::class_<Hit>(module, "Hit")
      .def("match", [](const Hit& self) { return match_fields(self.match()); })
      .def("lease_id",
           [](const Hit& self) { return nb::bytes(self.lease_id().data(), self.lease_id().size()); })
      .def("has_tensor", [](const Hit& self, const std::string& name,
                            uint32_t part) { return self.has_tensor(name, part); })
      .def("read", read_buffers, nb::arg(), nb::arg(), nb::arg().none())
      .def("read_stored", read_segments)
      .def("release", [](Hit& self) { without_gil([&] { self.release(); }); });
}

void bind_put(nb::module_& module) {
  nb::class_<Put>(module, "Put")
      .def("missing",
           [](const Put& self) {
             nb::list missing;
             for (const MissingRows& rows : self.missing()) {
               missing.append(nb::make_tuple(rows.name, rows.begin_row, rows.end_row));
             }
             return missing;
           })
      .def("write",
           [](Put& self, const nb::list& list, Milliseconds timeout) {
             const Sources sources(list);
             unwrap(without_gil([&] { return self.write(sources.get(), to_timeout(timeout)); }));
           })
      .def("commit",
           [](Put& self, Milliseconds timeout) {
             return put_fields(unwrap(without_gil([&] { return self.commit(to_timeout(timeout)); })));
           })
      .def("close", [](Put& self) { without_gil([&] { const Put abandoned = std::move(self); }); });
}

// Takes (max_tokens, align, lease, timeout, request).
LookupOptions to_lookup_options(const nb::tuple& fields) {
  return {nb::cast<uint64_t>(fields[0]), nb::cast<uint32_t>(fields[1]),
          milliseconds(nb::cast<int64_t>(fields[2])), to_timeout(nb::cast<Milliseconds>(fields[3])),
          nb::cast<uint64_t>(fields[4])};
}

// Takes (sync, timeout, time_to_live, user_salt).
PutOptions to_put_options(const nb::tuple& fields) {
  return {nb::cast<bool>(fields[0]), to_timeout(nb::cast<Milliseconds>(fields[1])),
          milliseconds(nb::cast<int64_t>(fields[2])), from_bytes(nb::cast<nb::bytes>(fields[3]))};
}

// Takes an Outcome's fields, in order. It keeps the GIL, since nothing waits and getting it back could.
void report(const Client& client, const Manifest& manifest, const nb::tuple& fields) {
  client.report(manifest,
                {nb::cast<uint64_t>(fields[0]), nb::cast<uint64_t>(fields[1]), nb::cast<uint64_t>(fields[2]),
                 nb::cast<uint64_t>(fields[3]), nb::cast<double>(fields[4]), nb::cast<uint64_t>(fields[5]),
                 nb::cast<double>(fields[6])});
}

Hit lookup(const Client& client, const std::vector<Manifest>& manifests, const nb::tuple& prompt_fields,
           const nb::tuple& option_fields) {
  const Prompt prompt = to_prompt(prompt_fields);
  const LookupOptions options = to_lookup_options(option_fields);
  return unwrap(without_gil([&] { return client.lookup(manifests, prompt, options); }));
}

nb::tuple probe(const Client& client, const std::vector<Manifest>& manifests, const nb::tuple& prompt_fields,
                const nb::tuple& option_fields) {
  const Prompt prompt = to_prompt(prompt_fields);
  const LookupOptions options = to_lookup_options(option_fields);
  return match_fields(unwrap(without_gil([&] { return client.probe(manifests, prompt, options); })));
}

Hit attach(const Client& client, const nb::bytes& lease, const Manifest& manifest, Milliseconds timeout) {
  LeaseId id{};
  if (lease.size() != id.size()) {
    raise_error(Error{ErrorCode::InvalidArgument, "lease_id has " + std::to_string(lease.size()) +
                                                      " bytes, expected " + std::to_string(id.size())});
  }
  std::memcpy(id.data(), lease.data(), id.size());
  return unwrap(without_gil([&] { return client.attach(id, manifest, to_timeout(timeout)); }));
}

nb::tuple admit(const Client& client, const Manifest& manifest, const RequestFields& request,
                Milliseconds timeout) {
  const Admission admission =
      unwrap(without_gil([&] { return client.admit(manifest, to_request(request), to_timeout(timeout)); }));
  return nb::make_tuple(admission.admitted, admission.size.raw_bytes, admission.size.stored_bytes,
                        admission.fitting_tokens, to_str(admission.reason));
}

nb::tuple put(const Client& client, const Manifest& manifest, const nb::tuple& prompt_fields,
              const nb::list& list, const nb::tuple& option_fields) {
  const Prompt prompt = to_prompt(prompt_fields);
  const Sources sources(list);
  const PutOptions options = to_put_options(option_fields);
  return put_fields(
      unwrap(without_gil([&] { return client.put(manifest, prompt, sources.get(), options); })));
}

Put begin_put(const Client& client, const Manifest& manifest, const nb::tuple& prompt_fields,
              const nb::list& list, const nb::tuple& option_fields) {
  const Prompt prompt = to_prompt(prompt_fields);
  std::vector<TensorOffer> offers;
  for (const nb::handle offer : list) {
    offers.push_back({nb::cast<std::string>(offer[0]), nb::cast<uint64_t>(offer[1])});
  }
  const PutOptions options = to_put_options(option_fields);
  return unwrap(without_gil([&] { return client.begin_put(manifest, prompt, offers, options); }));
}

std::vector<std::string> to_keys(const nb::list& list) {
  std::vector<std::string> keys;
  for (const nb::handle key : list) {
    keys.push_back(from_bytes(nb::cast<nb::bytes>(key)));
  }
  return keys;
}

std::vector<uint64_t> probe_blocks(const Client& client, const Manifest& manifest, const nb::list& list,
                                   Milliseconds timeout, bool counts_losses) {
  const std::vector<std::string> keys = to_keys(list);
  return unwrap(
      without_gil([&] { return client.probe_blocks(manifest, keys, to_timeout(timeout), counts_losses); }));
}

nb::list get_blocks(const Client& client, const Manifest& manifest, const nb::list& list, int64_t lease,
                    Milliseconds timeout, bool is_reported) {
  const std::vector<std::string> keys = to_keys(list);
  const BlockOptions options{milliseconds(lease), to_timeout(timeout), is_reported};
  nb::list hits;
  for (Hit& hit : unwrap(without_gil([&] { return client.get_blocks(manifest, keys, options); }))) {
    hits.append(nb::cast(std::move(hit)));
  }
  return hits;
}

// Takes a list of (hit, buffers).
void read_blocks(const Client& client, const nb::list& list, uint32_t threads, Milliseconds timeout) {
  std::deque<Buffers> buffers;
  std::vector<BlockBuffers> blocks;
  for (const nb::handle fields : list) {
    blocks.push_back(
        {nb::cast<const Hit*>(fields[0]), buffers.emplace_back(nb::cast<nb::list>(fields[1])).get()});
  }
  unwrap(without_gil([&] { return client.read_blocks(blocks, {threads, to_timeout(timeout)}); }));
}

// Takes a list of (key, parent, tokens, sources).
nb::list put_blocks(const Client& client, const Manifest& manifest, const nb::list& list,
                    const nb::tuple& option_fields) {
  std::deque<Sources> sources;
  std::vector<KeyedBlock> blocks;
  for (const nb::handle fields : list) {
    blocks.push_back({from_bytes(nb::cast<nb::bytes>(fields[0])), from_bytes(nb::cast<nb::bytes>(fields[1])),
                      nb::cast<uint64_t>(fields[2]),
                      sources.emplace_back(nb::cast<nb::list>(fields[3])).get()});
  }
  const PutOptions options = to_put_options(option_fields);
  nb::list results;
  for (const PutResult& result :
       unwrap(without_gil([&] { return client.put_blocks(manifest, blocks, options); }))) {
    results.append(put_fields(result));
  }
  return results;
}

nb::list read_feed(Feed& feed, Milliseconds timeout) {
  const auto to_bytes = [](const auto& values) {
    return nb::bytes(values.data(), values.size() * sizeof values[0]);
  };
  nb::list changes;
  for (const Change& change : unwrap(without_gil([&] { return feed.read(to_timeout(timeout)); }))) {
    nb::list marks;
    for (const MediaMark& mark : change.marks) {
      marks.append(nb::make_tuple(mark.position, mark.length, to_bytes(mark.digest)));
    }
    changes.append(nb::make_tuple(static_cast<int>(change.kind), change.part, to_hex(change.id),
                                  to_hex(change.parent), change.begin_token, change.end_token,
                                  to_bytes(change.token_ids), marks, to_bytes(change.note)));
  }
  return changes;
}

void bind_feeds_and_hints(nb::module_& module, nb::class_<Client>& client) {
  nb::class_<Feed>(module, "Feed")
      .def("read", read_feed)
      .def("is_current", [](const Feed& self) { return self.is_current(); })
      .def("close", [](Feed& self) { without_gil([&] { const Feed ended = std::move(self); }); });
  client
      .def("watch", [](const Client& self, const std::vector<Manifest>& manifests,
                       const nb::bytes& salt) { return self.watch(manifests, from_bytes(salt)); })
      .def("retain",
           [](const Client& self, const std::string& name, const std::vector<Manifest>& manifests,
              const nb::tuple& prompt_fields, int64_t duration, Milliseconds timeout) {
             const Prompt prompt = to_prompt(prompt_fields);
             const RetainOptions options{milliseconds(duration), to_timeout(timeout)};
             return unwrap(without_gil([&] { return self.retain(name, manifests, prompt, options); }));
           })
      .def("retain_blocks",
           [](const Client& self, const std::string& name, const Manifest& manifest, const nb::list& list,
              int64_t duration, Milliseconds timeout) {
             const std::vector<std::string> keys = to_keys(list);
             const RetainOptions options{milliseconds(duration), to_timeout(timeout)};
             return unwrap(without_gil([&] { return self.retain_blocks(name, manifest, keys, options); }));
           })
      .def("release",
           [](const Client& self, const std::string& name, Milliseconds timeout) {
             unwrap(without_gil([&] { return self.release(name, to_timeout(timeout)); }));
           })
      .def(
          "prefetch",
          [](const Client& self, const std::vector<Manifest>& manifests, const nb::tuple& prompt_fields,
             Milliseconds timeout) {
            const Prompt prompt = to_prompt(prompt_fields);
            return unwrap(without_gil([&] { return self.prefetch(manifests, prompt, to_timeout(timeout)); }));
          })
      .def("prefetch_blocks", [](const Client& self, const Manifest& manifest, const nb::list& list,
                                 Milliseconds timeout) {
        const std::vector<std::string> keys = to_keys(list);
        return unwrap(without_gil([&] { return self.prefetch_blocks(manifest, keys, to_timeout(timeout)); }));
      });
}

void bind_captures(nb::module_& module) {
  nb::class_<Capture>(module, "Capture")
      .def("step",
           [](Capture& self, uint64_t tokens, const nb::list& list) {
             const Sources sources(list);
             unwrap(without_gil([&] { return self.step(tokens, sources.get()); }));
           })
      .def("commit",
           [](Capture& self, const nb::tuple& prompt_fields) {
             const Prompt prompt = to_prompt(prompt_fields);
             return unwrap(without_gil([&] { return self.commit(prompt); }));
           })
      .def("close", [](Capture& self) { without_gil([&] { const Capture discarded = std::move(self); }); });

  nb::class_<CaptureQueue>(module, "CaptureQueue")
      .def_static("make",
                  [](const Client& client, uint64_t max_bytes, uint32_t max_puts) {
                    return CaptureQueue(client, {max_bytes, max_puts});
                  })
      .def("open",
           [](const CaptureQueue& self, const Manifest& manifest, const RequestFields& request,
              uint64_t stored_tokens, Milliseconds timeout, int64_t time_to_live) {
             const CaptureOptions options{.stored_tokens = stored_tokens,
                                          .timeout = to_timeout(timeout),
                                          .time_to_live = milliseconds(time_to_live)};
             return unwrap(without_gil([&] { return self.open(manifest, to_request(request), options); }));
           })
      .def("drain",
           [](const CaptureQueue& self, int64_t timeout) {
             return without_gil([&] { return self.drain(milliseconds(timeout)); });
           })
      .def("stats", [](const CaptureQueue& self) {
        const CaptureStats stats = self.stats();
        return nb::make_tuple(stats.admitted, stats.refused, stats.stored_puts, stats.dropped_puts,
                              stats.failed_puts, stats.queued_puts, stats.held_bytes,
                              to_str(stats.last_error));
      });
}

}  // namespace

ReadOptions to_read_options(const nb::tuple& fields) {
  return {.part = nb::cast<uint32_t>(fields[0]),
          .begin_token = nb::cast<uint64_t>(fields[1]),
          .end_token = nb::cast<uint64_t>(fields[2]),
          .threads = nb::cast<uint32_t>(fields[3]),
          .timeout = to_timeout(nb::cast<Milliseconds>(fields[4]))};
}

void bind_client(nb::module_& module) {
  bind_hit(module);
  bind_put(module);
  nb::class_<Client> client_class(module, "Client");
  client_class
      .def_static("make",
                  [](const nb::bytes& address, const std::string& namespace_name, const std::string& name,
                     int64_t lookup_timeout, int64_t transfer_timeout, const nb::bytes& token_file,
                     const nb::bytes& tls_ca, const nb::bytes& tls_certificate, const nb::bytes& tls_key) {
                    return Client({from_bytes(address), namespace_name, name, milliseconds(lookup_timeout),
                                   milliseconds(transfer_timeout), from_bytes(token_file), from_bytes(tls_ca),
                                   from_bytes(tls_certificate), from_bytes(tls_key)});
                  })
      .def("address",
           [](const Client& client) {
             const std::string address = client.address();
             return nb::bytes(address.data(), address.size());
           })
      .def("lookup", lookup)
      .def("probe", probe)
      .def("report", report)
      .def("attach", attach)
      .def("admit", admit)
      .def("put", put)
      .def("begin_put", begin_put)
      .def("probe_blocks", probe_blocks)
      .def("get_blocks", get_blocks)
      .def("read_blocks", read_blocks)
      .def("put_blocks", put_blocks);
  bind_feeds_and_hints(module, client_class);
  bind_captures(module);
  module.def("admin_command", [](const std::string& line, const nb::bytes& socket, int64_t timeout) {
    const AdminOptions options{from_bytes(socket), milliseconds(timeout)};
    return to_str(unwrap(without_gil([&] { return admin_command(line, options); })));
  });
}

}  // namespace statecache::python
