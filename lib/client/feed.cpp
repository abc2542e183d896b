#include "client/state.h"
#include "tensor/paging.h"

namespace statecache {
namespace {

// A paged prompt has a mark on every page. Those that stand for the page's tokens alone aren't the caller's.
void drop_page_marks(const Manifest& manifest, Change& change) {
  const auto plain = model::paged_prompt(manifest, Prompt(change.token_ids));
  if (!plain || !*plain) {
    return;
  }
  const std::vector<MediaMark>& pages = (*plain)->marks;
  std::erase_if(change.marks, [&](const MediaMark& mark) {
    const auto page =
        std::ranges::lower_bound(pages, mark.position - change.begin_token, {}, &MediaMark::position);
    return page != pages.end() && page->digest == mark.digest;
  });
}

}  // namespace

struct Feed::State {
  std::shared_ptr<client::Pool> pool;
  std::vector<Manifest> manifests;
  protocol::ReadFeed request;
  std::unique_ptr<client::Connection> connection;  // the daemon keeps the reader's place with it
  bool is_current = false;
};

Feed::Feed(std::unique_ptr<State> state) : state_(std::move(state)) {}
Feed::Feed(Feed&&) noexcept = default;
Feed& Feed::operator=(Feed&&) noexcept = default;
Feed::~Feed() = default;

bool Feed::is_current() const {
  return state_->is_current;
}

Result<std::vector<Change>> Feed::read(Timeout timeout) {
  return client::without_exceptions([&]() -> Result<std::vector<Change>> {
    const client::Deadline deadline = state_->pool->transfer_deadline(timeout);
    state_->is_current = false;
    // It is put back only after a success, so no change is ever lost without a Reset.
    std::unique_ptr<client::Connection> connection = std::move(state_->connection);
    if (connection == nullptr || !connection->is_alive()) {
      SC_ASSIGN(connection, state_->pool->open(deadline));
      SC_TRY(connection->check_feeds_and_hints());
    }
    SC_ASSIGN(protocol::Changes reply, connection->call(state_->request, deadline));
    for (Change& change : reply.changes) {
      if (change.kind > ChangeKind::Removed || change.part >= state_->manifests.size() ||
          change.end_token < change.begin_token) {
        return connection->reject("a change's kind, part or tokens are out of range");
      }
      if (!change.marks.empty()) {
        drop_page_marks(state_->manifests[change.part], change);
      }
    }
    state_->connection = std::move(connection);
    state_->is_current = reply.is_current;
    return std::move(reply.changes);
  });
}

Feed Client::watch(std::span<const Manifest> manifests, std::string salt) const {
  auto feed = std::make_unique<Feed::State>();
  feed->pool = state_->pool;
  feed->manifests.assign(manifests.begin(), manifests.end());
  feed->request.salt = std::move(salt);
  for (const Manifest& manifest : manifests) {
    feed->request.manifests.push_back(manifest.id());
  }
  return Feed(std::move(feed));
}

}  // namespace statecache
