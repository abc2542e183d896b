// Which extents each reader of a feed has yet to hear of. For one thread, the committer's. It does no I/O,
// and costs nothing while there is no reader.
//
// A reader first gets a snapshot: a walk down from the roots, a step at a time. What is added or removed
// meanwhile waits in its backlog, so it may hear of an extent twice. A backlog that grows too long is
// dropped, and the reader starts again. So it does after a rare change that a list of extents wouldn't
// describe: a clear, or an extent that loses or gains a parent.
#pragma once

#include <deque>
#include <map>

#include "store/index/extent_map.h"

namespace statecache::store {

class ChangeLog {
 public:
  struct Entry {
    ExtentPtr extent;
    bool is_removal = false;
    uint32_t part = 0;
    Digest parent{};  // the node that its first one goes on from
    Digest root{};    // the first node of its prompt
  };

  // Any thread may create or destroy one. Only the log touches its contents.
  class Reader {
   public:
    explicit Reader(std::vector<ModelNamespace> scopes) : scopes_(std::move(scopes)) {}

   private:
    friend class ChangeLog;
    struct Unvisited {
      ExtentPtr extent;
      ExtentPtr root;
    };

    const std::vector<ModelNamespace> scopes_;
    bool must_restart_ = true;
    size_t begun_parts_ = 0;
    std::vector<Unvisited> unvisited_;  // of the part that was begun last
    std::deque<Entry> backlog_;
    size_t backlog_cost_ = 0;
  };

  struct Step {
    bool is_restart = false;
    std::vector<Entry> entries;
    bool has_more = false;
  };
  using Models = std::map<ModelNamespace, std::shared_ptr<ModelTree>>;

  // In nodes, with each extent as 16 more.
  static constexpr size_t kMaxBacklog = 1 << 18;

  // It keeps the reader only for as long as another does.
  void add_reader(const std::shared_ptr<Reader>& reader);
  // All of them, and those of one namespace.
  std::pair<size_t, size_t> count_readers(std::string_view namespace_name);
  bool is_watched(const ModelNamespace& scope) const { return readers_.contains(scope); }

  // The extents of any model that were added or removed since the last call, in no order. Nothing if there
  // were too many, or if this is the first call.
  std::optional<std::vector<ExtentPtr>> take_touched();

  // Parents first.
  void note_added(std::span<const ExtentPtr> extents);
  void note_removed(Extent& extent);
  void restart(const ModelNamespace& scope);

  // About `max_nodes` nodes.
  static Step take(Reader& reader, const Models& models, const ExtentMap& map, size_t max_nodes);

 private:
  void append(const ModelNamespace& scope, Entry entry);
  void touch(Extent& extent);
  static void restart(Reader& reader);
  static std::optional<Entry> walk_on(Reader& reader, const Models& models, const ExtentMap& map);

  struct Watcher {
    std::weak_ptr<Reader> reader;
    uint32_t part = 0;
  };
  std::multimap<ModelNamespace, Watcher> readers_;
  std::optional<std::vector<ExtentPtr>> touched_;
  size_t touched_cost_ = 0;
};

}  // namespace statecache::store
