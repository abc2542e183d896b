#include "store/index/change_log.h"

namespace statecache::store {
namespace {

size_t cost_of(const Extent& extent) {
  return extent.nodes.size() + 16;
}

}  // namespace

void ChangeLog::add_reader(const std::shared_ptr<Reader>& reader) {
  for (uint32_t part = 0; part < reader->scopes_.size(); ++part) {
    readers_.emplace(reader->scopes_[part], Watcher{reader, part});
  }
}

std::pair<size_t, size_t> ChangeLog::count_readers(std::string_view namespace_name) {
  std::erase_if(readers_, [](const auto& each) { return each.second.reader.expired(); });
  std::pair<size_t, size_t> counts;
  for (const auto& [scope, watcher] : readers_) {
    if (watcher.part == 0) {
      ++counts.first;
      counts.second += scope.namespace_name == namespace_name ? 1 : 0;
    }
  }
  return counts;
}

void ChangeLog::append(const ModelNamespace& scope, Entry entry) {
  for (auto [watcher, end] = readers_.equal_range(scope); watcher != end;) {
    const std::shared_ptr<Reader> reader = watcher->second.reader.lock();
    if (reader == nullptr) {
      watcher = readers_.erase(watcher);
      continue;
    }
    entry.part = (watcher++)->second.part;
    if (reader->must_restart_) {
      continue;
    }
    reader->backlog_.push_back(entry);
    if ((reader->backlog_cost_ += cost_of(*entry.extent)) > kMaxBacklog) {
      restart(*reader);
    }
  }
}

void ChangeLog::touch(Extent& extent) {
  if (!touched_ || extent.kind != ExtentKind::Rows) {
    return;
  }
  touched_->emplace_back(&extent);
  if ((touched_cost_ += cost_of(extent)) > kMaxBacklog) {
    touched_.reset();
  }
}

std::optional<std::vector<ExtentPtr>> ChangeLog::take_touched() {
  touched_cost_ = 0;
  return std::exchange(touched_, std::vector<ExtentPtr>());
}

void ChangeLog::note_added(std::span<const ExtentPtr> extents) {
  const Extent* last = nullptr;
  Digest root{};
  for (const ExtentPtr& extent : extents) {
    touch(*extent);
    if (extent->kind != ExtentKind::Rows || !is_watched(extent->model->scope)) {
      continue;
    }
    if (!extent->is_batch() && (last == nullptr || extent->tree.parent != last)) {
      root = extent->top().nodes[0].key;
    }
    last = extent.get();
    append(extent->model->scope, {.extent = extent, .parent = extent->tree.parent_key, .root = root});
  }
}

void ChangeLog::note_removed(Extent& extent) {
  if (extent.refs.is_merged()) {
    return;
  }
  touch(extent);
  if (extent.kind == ExtentKind::Rows && !extent.model->is_detached) {
    append(extent.model->scope, {.extent = &extent, .is_removal = true});
  }
}

void ChangeLog::restart(Reader& reader) {
  reader.must_restart_ = true;
  reader.unvisited_ = {};
  reader.backlog_ = {};
  reader.backlog_cost_ = 0;
}

void ChangeLog::restart(const ModelNamespace& scope) {
  for (auto [watcher, end] = readers_.equal_range(scope); watcher != end; ++watcher) {
    if (const std::shared_ptr<Reader> reader = watcher->second.reader.lock()) {
      restart(*reader);
    }
  }
}

// It gives a removed extent too, so that passing over many of them takes several steps.
std::optional<ChangeLog::Entry> ChangeLog::walk_on(Reader& reader, const Models& models,
                                                   const ExtentMap& map) {
  while (reader.unvisited_.empty()) {
    if (reader.begun_parts_ == reader.scopes_.size()) {
      return std::nullopt;
    }
    if (const auto model = models.find(reader.scopes_[reader.begun_parts_++]); model != models.end()) {
      // Oldest first, since a keyed block is a root if it was put while its parent was absent.
      for (Extent& root : model->second->roots) {
        reader.unvisited_.push_back({&root, &root});
      }
      std::ranges::reverse(reader.unvisited_);
    }
  }
  Reader::Unvisited next = std::move(reader.unvisited_.back());
  reader.unvisited_.pop_back();
  next.extent = map.follow_merge(next.extent);
  for (Extent& branch : next.extent->tree.branches) {
    reader.unvisited_.push_back({&branch, next.root});
  }
  return Entry{.extent = next.extent,
               .part = static_cast<uint32_t>(reader.begun_parts_ - 1),
               .parent = next.extent->tree.parent_key,
               .root = next.root->nodes[0].key};
}

ChangeLog::Step ChangeLog::take(Reader& reader, const Models& models, const ExtentMap& map,
                                size_t max_nodes) {
  Step step{.is_restart = std::exchange(reader.must_restart_, false)};
  if (step.is_restart) {
    reader.begun_parts_ = 0;
  }
  for (size_t nodes = 0; nodes < max_nodes; nodes += step.entries.back().extent->nodes.size()) {
    if (std::optional<Entry> visited = walk_on(reader, models, map)) {
      step.entries.push_back(*std::move(visited));
    } else if (reader.backlog_.empty()) {
      return step;
    } else {
      reader.backlog_cost_ -= cost_of(*reader.backlog_.front().extent);
      step.entries.push_back(std::move(reader.backlog_.front()));
      reader.backlog_.pop_front();
    }
  }
  step.has_more = true;
  return step;
}

}  // namespace statecache::store
