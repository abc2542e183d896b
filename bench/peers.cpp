#include "bench/peers.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "util/text.h"

namespace statecache::bench {
namespace {

using Pieces = std::vector<util::MutableBytes>;

struct Pipelining {
  uint64_t value_bytes = 0;
  size_t depth = 0;

  std::string label(std::string_view command) const {
    return fmt::format("Valkey {}, {} KiB x {}", command, value_bytes >> 10, depth);
  }
};
// The values are cut wherever suits Valkey, with no regard to tokens.
constexpr Pipelining kPipelinings[] = {{32 << 10, 64},  {128 << 10, 8}, {128 << 10, 64}, {512 << 10, 4},
                                       {512 << 10, 16}, {2 << 20, 2},   {8 << 20, 2}};

util::UniqueFd open_file(const std::string& path, int flags) {
  util::UniqueFd fd(::open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (!fd) {
    throw std::system_error(errno, std::generic_category(), path);
  }
  return fd;
}

enum class Writing : uint8_t { Buffered, WithWriteBack, Direct };

// The thread with that index takes every `threads`th piece, for a file of its own.
void write_durably(const std::string& path, const Pieces& pieces, uint32_t times,
                   Writing writing = Writing::Buffered, uint32_t thread = 0, uint32_t threads = 1) {
  const util::UniqueFd file =
      open_file(path, O_WRONLY | O_CREAT | O_TRUNC | (writing == Writing::Direct ? O_DIRECT : 0));
  for (size_t index = thread; index < times * pieces.size(); index += threads) {
    const util::Bytes piece = pieces[index % pieces.size()];
    if (::write(file.get(), piece.data(), piece.size()) != static_cast<ssize_t>(piece.size())) {
      throw std::runtime_error("can't write " + path);
    }
    if (writing == Writing::WithWriteBack) {
      ::sync_file_range(file.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    }
  }
  if (::fsync(file.get()) != 0) {
    throw std::runtime_error("can't sync " + path);
  }
}

}  // namespace

void transfer(const Valkey& valkey, bool over_tcp, std::span<const util::MutableBytes> pieces, size_t depth,
              Transfer call) {
  in_parallel(kConnections, [&](uint32_t index) {
    const size_t share = pieces.size() / kConnections;
    (valkey.connect(over_tcp).*call)(index * share, pieces.subspan(index * share, share), depth);
  });
}

Side valkey_get(const Valkey& valkey, Workload& workload, bool over_tcp) {
  const auto loaded_bytes = std::make_shared<uint64_t>(0);
  std::vector<Side> sides;
  for (const Pipelining each : kPipelinings) {
    const auto prepare = [&, each, loaded_bytes] {
      if (std::exchange(*loaded_bytes, each.value_bytes) != each.value_bytes) {
        valkey.clear();
        transfer(valkey, false, workload.values(each.value_bytes), each.depth, &ValkeyConnection::set);
      }
      workload.clear_buffers();
    };
    sides.push_back({.label = each.label("GET"),
                     .peer = valkey.pid(),
                     .prepare = prepare,
                     .run =
                         [&, each, over_tcp, pieces = workload.buffers(each.value_bytes)] {
                           transfer(valkey, over_tcp, pieces, each.depth, &ValkeyConnection::get);
                         },
                     .verify = [&] { workload.verify_buffers(Stored::Exact); }});
  }
  return fastest(sides);
}

Side valkey_set(const Valkey& valkey, Workload& workload) {
  std::vector<Side> sides;
  for (const Pipelining each : kPipelinings) {
    const auto verify = [&, each] {
      workload.clear_buffers();
      transfer(valkey, false, workload.buffers(each.value_bytes), each.depth, &ValkeyConnection::get);
      workload.verify_buffers(Stored::Exact);
      valkey.clear();
    };
    const auto set = [&, each, pieces = workload.values(each.value_bytes)] {
      transfer(valkey, false, pieces, each.depth, &ValkeyConnection::set);
    };
    // It is as good as full: each new value takes the memory of an old one.
    sides.push_back({.label = each.label("SET"),
                     .peer = valkey.pid(),
                     .prepare = [set] { set(), settle_disk(); },
                     .run = set,
                     .verify = verify});
  }
  return fastest(sides);
}

Side plain_cold_read(const std::string& path, Workload& workload) {
  constexpr uint64_t kPieceBytes = 4 << 20;
  write_durably(path, workload.values(kPieceBytes), 1);
  std::vector<Side> sides;
  for (const int direct : {0, O_DIRECT}) {
    if (!util::UniqueFd(::open(path.c_str(), O_RDONLY | direct))) {
      continue;  // the file system lacks it
    }
    for (const uint32_t threads : {1, 2, 4}) {
      const auto read_share = [path, direct, threads,
                               pieces = workload.buffers(kPieceBytes)](uint32_t share) {
        const util::UniqueFd file = open_file(path, O_RDONLY | direct);
        for (size_t index = share * pieces.size() / threads; index < (share + 1) * pieces.size() / threads;
             ++index) {
          if (::pread(file.get(), pieces[index].data(), kPieceBytes,
                      static_cast<off_t>(index * kPieceBytes)) < 0) {
            throw std::runtime_error("can't read " + path);
          }
        }
      };
      sides.push_back({.label = fmt::format("read{} x {}", direct != 0 ? ", O_DIRECT" : "", threads),
                       .prepare = [&, path] { workload.clear_buffers(), drop_from_cache(path); },
                       .run = [threads, read_share] { in_parallel(threads, read_share); },
                       .verify = [&] { workload.verify_buffers(Stored::Exact); }});
    }
  }
  return fastest(sides);
}

Side plain_durable_write(const std::string& path, Workload& workload, uint32_t gibibytes) {
  const auto side = [&](const char* label, Writing writing, uint32_t threads, uint32_t times) {
    const auto path_of = [path](uint32_t thread) { return path + std::to_string(thread); };
    const auto write_share = [=, pieces = workload.values(4 << 20)](uint32_t thread) {
      write_durably(path_of(thread), pieces, times, writing, thread, threads);
    };
    return Side{.label = fmt::format("{} x {}", label, threads),
                .prepare = settle_disk,
                .run = [=] { in_parallel(threads, write_share); },
                .verify =
                    [=] {
                      in_parallel(threads,
                                  [&](uint32_t thread) { std::filesystem::remove(path_of(thread)); });
                    }};
  };
  const bool has_direct =
      static_cast<bool>(util::UniqueFd(::open(path.c_str(), O_WRONLY | O_CREAT | O_DIRECT, 0600)));
  std::vector<Side> trials;
  std::vector<Side> sides;
  for (const auto& [label, writing] :
       {std::pair("write", Writing::Buffered), std::pair("write, early write-back", Writing::WithWriteBack),
        std::pair("write, O_DIRECT", Writing::Direct)}) {
    for (const uint32_t threads : {1, 2, 4}) {
      if (has_direct || writing != Writing::Direct) {
        trials.push_back(side(label, writing, threads, 1));
        sides.push_back(side(label, writing, threads, gibibytes));
      }
    }
  }
  return *std::ranges::find(sides, fastest(trials).label, &Side::label);
}

void drop_from_cache(const std::string& path) {
  ::posix_fadvise(open_file(path, O_RDONLY).get(), 0, 0, POSIX_FADV_DONTNEED);
}

void settle_disk() {
  ::syncfs(open_file(std::filesystem::temp_directory_path(), O_RDONLY).get());
}

}  // namespace statecache::bench
