// What the store's layout decides: a full store, a chat's many turns, and small keyed blocks.
#include <fmt/core.h>

#include <filesystem>
#include <thread>

#include "bench/measurements.h"
#include "bench/peers.h"
#include "support/must.h"
#include "support/tensors.h"
#include "util/files.h"

namespace statecache::bench {
namespace {

using test::must;

constexpr uint64_t kBlockTokens = 16;

// Keyed blocks over pieces of memory, in batches of which each is a chain.
class KeyedBlocks {
 public:
  KeyedBlocks(uint64_t block_bytes, size_t batch_blocks)
      : shape_{kBlockTokens, block_bytes / kBlockTokens},
        batch_blocks_(batch_blocks),
        manifest_(must(Manifest::parse(fmt::format(
            R"({{"version": 1, "identity": {{"weights": "bench"}}, "block_tokens": {}, "tensors": [
                {{"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", {}]}}]}})",
            shape_[0], shape_[1])))) {}

  void put(const Client& client, uint64_t first_key, std::span<const util::MutableBytes> values) const {
    in_batches(values.size(), [&](size_t first) {
      std::vector<TensorSource> sources;
      std::vector<KeyedBlock> blocks;
      sources.reserve(batch_blocks_);
      for (size_t i = first; i < first + batch_blocks_; ++i) {
        sources.push_back({"rows", values[i].data(), DType::U8, shape_});
        blocks.push_back({std::to_string(first_key + i),
                          i == first ? "" : blocks.back().key,
                          kBlockTokens,
                          {&sources.back(), 1}});
      }
      must(client.put_blocks(manifest_, blocks));
    });
  }

  void get(const Client& client, uint64_t first_key, std::span<const util::MutableBytes> buffers) const {
    in_batches(buffers.size(), [&](size_t first) {
      std::vector<std::string> keys;
      for (size_t i = first; i < first + batch_blocks_; ++i) {
        keys.push_back(std::to_string(first_key + i));
      }
      TensorBuffer buffer{"rows", nullptr, DType::U8, shape_};
      for (const Hit& hit : must(client.get_blocks(manifest_, keys))) {
        buffer.data = buffers[first++].data();
        must(hit.read({&buffer, 1}));
      }
    });
  }

  // Calls `run` with the first block of each batch, on kConnections threads.
  void in_batches(size_t blocks, const std::function<void(size_t)>& run) const {
    in_parallel(kConnections, [&](uint32_t connection) {
      for (size_t first = connection * batch_blocks_; first < blocks; first += kConnections * batch_blocks_) {
        run(first);
      }
    });
  }

 private:
  const Shape shape_;
  const size_t batch_blocks_;
  const Manifest manifest_;
};

uint64_t allocated_bytes(const std::string& directory) {
  uint64_t bytes = 0;
  for (const std::string& path : test::files_under(directory)) {
    std::error_code gone;
    const uint64_t size = std::filesystem::file_size(path, gone);
    bytes += gone ? 0 : util::disk_bytes_of(size);
  }
  return bytes;
}

void measure_full_store(Report& report, Workload& workload) {
  constexpr uint64_t kBlockBytes = 2 << 20;
  const KeyedBlocks blocks(kBlockBytes, 16);
  const auto values = workload.values(kBlockBytes);
  test::Daemon empty({.arguments = {"--capacity", "2GiB"}});
  test::Daemon full(full_store_options(2));
  uint64_t first_key = 0;
  const auto put = [&](test::Daemon& daemon) {
    blocks.put(daemon.client(), first_key += values.size(), values);
  };
  fill_store(full, [&] { put(full); });
  const auto side = [&](const char* label, const char* ratio, test::Daemon& daemon) {
    const auto verify = [&] {
      workload.clear_buffers();
      blocks.get(daemon.client(), first_key, workload.buffers(kBlockBytes));
      workload.verify_buffers(Stored::Exact);
      run_admin(empty, "clear --all");
      run_admin(full, "flush");
    };
    return Side{label, ratio, &daemon, 0, settle_disk, [&] { put(daemon); }, verify};
  };
  report.compare("1 GiB of 2 MiB blocks", Workload::kBytes,
                 [&] { return side("into an empty store", "", empty); },
                 {side("into a full one", "put_full_empty", full)});
}

void measure_chats(Report& report, Workload& workload) {
  constexpr uint64_t kChatTokens = 2048;
  constexpr uint64_t kTurns = 400;
  constexpr uint32_t kChats = Workload::kTokens / kChatTokens;
  test::Daemon at_once(Workload::daemon_options());
  test::Daemon in_turns(Workload::daemon_options());
  const Client client = in_turns.client();
  const Manifest manifest = Workload::manifest(Stored::Exact);
  for (uint32_t chat = 0; chat < kChats; ++chat) {
    workload.put(at_once.client(), Stored::Exact, test::make_prompt(kChatTokens, chat), {.sync = true},
                 chat * kChatTokens);
    for (uint64_t turn = 1; turn <= kTurns; ++turn) {
      const Prompt prompt = test::make_prompt(kChatTokens * turn / kTurns, chat);
      must(client.lookup(manifest, prompt));
      workload.put(client, Stored::Exact, prompt, {}, chat * kChatTokens);
    }
  }
  // The merges that those lookups began.
  for (uint64_t merged = UINT64_MAX; std::exchange(merged, in_turns.stat("merged_files")) != merged;) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  run_admin(in_turns, "flush");
  fmt::print(
      "{} turns lie in {} files, and {:.2f} bytes went to the disk for each byte stored.\n", kChats * kTurns,
      in_turns.block_files().size(),
      static_cast<double>(disk_written_bytes(in_turns)) / static_cast<double>(in_turns.stat("stored_bytes")));
  for (const bool is_by_layer : {false, true}) {
    const auto side = [&](const char* label, const char* ratio, test::Daemon& daemon) {
      const auto run = [&workload, is_by_layer, reader = daemon.client()] {
        for (uint32_t chat = 0; chat < kChats; ++chat) {
          workload.restore(reader, test::make_prompt(kChatTokens, chat), {.is_by_layer = is_by_layer},
                           chat * kChatTokens);
        }
      };
      return Side{label,
                  ratio,
                  &daemon,
                  0,
                  [&] { workload.clear_buffers(); },
                  run,
                  [&] { workload.verify_buffers(Stored::Exact); }};
    };
    report.compare(is_by_layer ? "Chats, layer by layer" : "Chats of 2,048 tokens", Workload::kBytes,
                   [&] { return side("stored at once", "", at_once); },
                   {side("stored in 400 turns", is_by_layer ? "chat_read_layers" : "chat_read", in_turns)});
  }
}

void measure_small_blocks(Report& report, Workload& workload, const std::string& valkey_program) {
  constexpr uint64_t kBlockBytes = 4 << 10;
  constexpr size_t kBatchBlocks = 128;
  const KeyedBlocks blocks(kBlockBytes, kBatchBlocks);
  const auto values = workload.values(kBlockBytes);
  const auto buffers = workload.buffers(kBlockBytes);
  const Work work = Work::calls(values.size());
  test::Daemon daemon(full_store_options(2));
  const Client client = daemon.client();
  const Valkey valkey(valkey_program, true);
  const auto through_valkey = [&](Transfer call, std::span<const util::MutableBytes> pieces) {
    return [&valkey, call, pieces] { transfer(valkey, false, pieces, kBatchBlocks, call); };
  };
  const auto clear_buffers = [&] { workload.clear_buffers(); };
  const auto verify_buffers = [&] { workload.verify_buffers(Stored::Exact); };
  uint64_t first_key = 0;
  const auto put = [&] { blocks.put(client, first_key += values.size(), values); };
  const auto get = [&] { blocks.get(client, first_key, buffers); };

  const auto set_side = [&](const char* label, Transfer set) {
    const auto run = through_valkey(set, values);
    return Side{
        label, "", nullptr, valkey.pid(), [run] { run(), settle_disk(); }, run, [&] { valkey.clear(); }};
  };
  const auto check_puts = [&] {
    run_admin(daemon, "flush");
    clear_buffers();
    get();
    verify_buffers();
  };
  report.compare("Puts of 4 KiB, 128 a batch", work,
                 [&] {
                   fill_store(daemon, put);
                   return fastest({set_side("Valkey SET, streamed", &ValkeyConnection::set),
                                   set_side("Valkey SET, batched", &ValkeyConnection::set_in_batches)});
                 },
                 {{"put_blocks", "small_put_valkey", &daemon, 0, settle_disk, put, check_puts}});

  daemon.stop();
  std::filesystem::remove_all(daemon.data_dir());
  daemon.options().arguments = Workload::daemon_options().arguments;
  daemon.start();
  put();
  run_admin(daemon, "flush");
  fmt::print("  The store takes {:.3f} times their bytes on the disk.\n",
             static_cast<double>(allocated_bytes(daemon.data_dir())) / Workload::kBytes);
  const auto get_side = [&](const char* label, Transfer call) {
    return Side{label,         "", nullptr, valkey.pid(), clear_buffers, through_valkey(call, buffers),
                verify_buffers};
  };
  const auto best_get = [&] {
    through_valkey(&ValkeyConnection::set_in_batches, values)();
    settle_disk();
    return fastest({get_side("Valkey GET, streamed", &ValkeyConnection::get),
                    get_side("Valkey GET, batched", &ValkeyConnection::get_in_batches)});
  };
  report.compare(
      "Gets of 4 KiB, 128 a batch", work, best_get,
      {{"get_blocks, and read", "small_get_valkey", &daemon, 0, clear_buffers, get, verify_buffers}});
}

}  // namespace

void measure_extents(Report& report) {
  Workload workload;
  if (report.wants("put_full_empty")) {
    measure_full_store(report, workload);
  }
  if (report.wants("chat_read") || report.wants("chat_read_layers")) {
    measure_chats(report, workload);
  }
  if (report.wants("small_put_valkey") || report.wants("small_get_valkey")) {
    if (const auto program = Valkey::find("small_put_valkey and small_get_valkey")) {
      measure_small_blocks(report, workload, *program);
    }
  }
}

}  // namespace statecache::bench
