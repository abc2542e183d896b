#include "remote/clears/clear_board.h"

#include "remote/clears/clear_record.h"
#include "remote/names.h"
#include "remote/peers/directory.h"
#include "remote/s3/bucket.h"

namespace statecache::remote {
namespace {

// A damaged list can be replaced. Any other failure leaves it unknown.
Result<ClearBoard::Copy> copy_of(const Result<std::string>& envelope, std::string version) {
  auto rules = envelope ? open_record<ClearRules>(kClearsName, *envelope) : envelope.error();
  if (!rules && rules.error().code != ErrorCode::Damaged) {
    return rules.error();
  }
  return ClearBoard::Copy{std::move(rules), std::move(version)};
}

// A copy's version is the condition under which it may be replaced.
class BucketBoard final : public ClearBoard {
 public:
  explicit BucketBoard(s3::Bucket& bucket) : bucket_(bucket) {}

  std::string_view name() const override { return "the bucket"; }
  std::string url() const override { return bucket_.location().url(); }
  Status check_writable() const override { return bucket_.check_writable(); }

  Result<Copy> read() override {
    auto object = bucket_.get_text(kClearsName, kMaxEnvelopeBytes);
    if (!object) {
      return copy_of(object.error(), "");
    }
    std::optional<s3::Text>& text = *object;
    return text ? copy_of(std::move(text->content), s3::if_unchanged(text->version))
                : Copy{.version = s3::if_absent()};
  }

  Result<bool> replace(const Copy& copy, const ClearRules& rules) override {
    return bucket_.put_text(kClearsName, seal_record(kClearsName, rules), copy.version);
  }

 private:
  s3::Bucket& bucket_;
};

// It is read every second, so the list itself is fetched only when it has changed.
class DirectoryBoard final : public ClearBoard {
 public:
  DirectoryBoard(peers::Directory& directory, std::string url)
      : directory_(directory), url_(std::move(url)) {}

  std::string_view name() const override { return "the directory"; }
  std::string url() const override { return url_; }
  Status check_writable() const override { return {}; }

  Result<Copy> read() override {
    const peers::Deadline deadline(peers::kDirectoryTimeout);
    SC_ASSIGN(std::string version, directory_.clears_version(deadline));
    if (version.empty()) {
      last_ = {};
    } else if (version != last_.version || !last_.rules) {
      SC_ASSIGN(last_, copy_of(directory_.read_clears(deadline), std::move(version)));
    }
    return last_;
  }

  Result<bool> replace(const Copy& copy, const ClearRules& rules) override {
    return directory_.replace_clears(copy.version, seal_record(kClearsName, rules),
                                     peers::Deadline(peers::kDirectoryTimeout));
  }

 private:
  peers::Directory& directory_;
  const std::string url_;
  Copy last_;
};

}  // namespace

std::unique_ptr<ClearBoard> board_in(s3::Bucket& bucket) {
  return std::make_unique<BucketBoard>(bucket);
}

std::unique_ptr<ClearBoard> board_in(peers::Directory& directory, std::string url) {
  return std::make_unique<DirectoryBoard>(directory, std::move(url));
}

}  // namespace statecache::remote
