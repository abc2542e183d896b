#include "bench/peers.h"

#include <fcntl.h>
#include <fmt/core.h>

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
constexpr Pipelining kPipelinings[] = {{32 << 10, 64},  {128 << 10, 8}, {128 << 10, 64}, {512 << 10, 4},
                                       {512 << 10, 16}, {2 << 20, 2},   {8 << 20, 2}};

// The values are cut wherever suits Valkey, with no regard to tokens.
void transfer(const Valkey& valkey, bool over_tcp, const Pieces& pieces, size_t depth,
              decltype(&ValkeyConnection::get) call) {
  in_parallel(kConnections, [&](uint32_t index) {
    const size_t share = pieces.size() / kConnections;
    (valkey.connect(over_tcp).*call)(index * share, std::span(pieces).subspan(index * share, share), depth);
  });
}

util::UniqueFd open_file(const std::string& path, int flags) {
  util::UniqueFd fd(::open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (!fd) {
    throw std::system_error(errno, std::generic_category(), path);
  }
  return fd;
}

void write_durably(const std::string& path, const Pieces& pieces, uint32_t times) {
  const util::UniqueFd file = open_file(path, O_WRONLY | O_CREAT | O_TRUNC);
  for (size_t index = 0; index < times * pieces.size(); ++index) {
    const util::Bytes piece = pieces[index % pieces.size()];
    if (::write(file.get(), piece.data(), piece.size()) != static_cast<ssize_t>(piece.size())) {
      throw std::runtime_error("can't write " + path);
    }
  }
  if (::fsync(file.get()) != 0) {
    throw std::runtime_error("can't sync " + path);
  }
}

}  // namespace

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
    sides.push_back({.label = each.label("SET"),
                     .peer = valkey.pid(),
                     .prepare = settle_disk,
                     .run =
                         [&, each, pieces = workload.values(each.value_bytes)] {
                           transfer(valkey, false, pieces, each.depth, &ValkeyConnection::set);
                         },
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
  return {
      .label = "write and fsync",
      .prepare = settle_disk,
      .run = [path, gibibytes, pieces = workload.values(4 << 20)] { write_durably(path, pieces, gibibytes); },
      .verify = [path] { std::filesystem::remove(path); }};
}

void drop_from_cache(const std::string& path) {
  ::posix_fadvise(open_file(path, O_RDONLY).get(), 0, 0, POSIX_FADV_DONTNEED);
}

void settle_disk() {
  ::syncfs(open_file(std::filesystem::temp_directory_path(), O_RDONLY).get());
}

}  // namespace statecache::bench
