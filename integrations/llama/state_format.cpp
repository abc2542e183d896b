#include "llama/state_format.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::llama {
namespace {

constexpr uint32_t kSlotFileMagic = 0x67677371;
constexpr uint32_t kBufferMagic = 0xaf143cd8;
constexpr uint32_t kCheckpointsMagic = 0x504b4353;
constexpr uint32_t kDraftMagic = 0x54464453;
constexpr uint32_t kOldestFileVersion = 2;
constexpr uint32_t kNewestFileVersion = 4;
constexpr uint32_t kSectionVersion = 1;  // of packed tokens, checkpoints and a draft
constexpr uint32_t kPackedTokensMark = UINT32_MAX;
constexpr uint32_t kPackedTokensWords = 4;  // beside the tokens: the mark, the version and two counts
constexpr uint64_t kBufferHeaderBytes = 8;
constexpr uint32_t kMaxStreams = 4096;
constexpr uint32_t kMaxCheckpoints = 4096;
constexpr uint64_t kMaxRowBytes = uint64_t{1} << 31;

// Reads a range of a state. After the first fault every read gives 0, so loops end and callers check once.
class Cursor {
 public:
  explicit Cursor(util::Bytes state) : state_(state), end_(state.size()) {}

  size_t offset() const { return offset_; }
  size_t left() const { return end_ - offset_; }
  bool is_good() const { return !fault_; }
  Status status() const { return fault_ ? Status(*fault_) : Status(); }

  bool expect(bool holds, std::string_view otherwise) {
    if (!holds && !fault_) {
      fault_ = util::invalid("llama.cpp's state of {} bytes is refused at byte {}: {}", state_.size(),
                             offset_, otherwise);
    }
    return !fault_;
  }

  bool has(uint64_t count, uint64_t bytes_each) {
    return expect(bytes_each == 0 || count <= left() / bytes_each, "it ends early");
  }

  void skip(uint64_t count, uint64_t bytes_each) {
    offset_ += has(count, bytes_each) ? count * bytes_each : 0;
  }

  template <class Number = uint32_t>
  Number read() {
    Number number = 0;
    if (has(1, sizeof number)) {
      std::memcpy(&number, state_.data() + offset_, sizeof number);
      offset_ += sizeof number;
    }
    return number;
  }

  bool is_at(uint32_t word) const { return left() >= sizeof word && Cursor(*this).read() == word; }
  bool is_at_end_of_context() const { return left() == 0 || is_at(kCheckpointsMagic) || is_at(kDraftMagic); }

  // Passes over a size and that many bytes, and gives a cursor for them.
  Cursor read_sized() {
    const auto bytes = read<uint64_t>();
    Cursor inner = *this;
    skip(bytes, 1);
    inner.end_ = offset_;
    return inner;
  }

 private:
  util::Bytes state_;
  size_t offset_ = 0;
  size_t end_;
  std::optional<Error> fault_;
};

struct Arrangement {
  size_t attention_parts = 0;
  bool has_recurrent = false;
  uint32_t extra_cell_fields = 0;
  bool states_rotations = false;
  bool has_values = true;
};

Arrangement arrangement_of(const ContextFormat& format) {
  const bool has_values = std::ranges::any_of(
      format.attention, [](const AttentionPart& part) { return part.runs.size() > part.layers; });
  return {format.attention.size(), format.model_layers > 0, format.extra_cell_fields, format.states_rotations,
          has_values};
}

struct ParsedContext {
  ContextFormat format;
  ContextMap map;
};

class ContextParser {
 public:
  ContextParser(Cursor& cursor, Arrangement arrangement) : in_(cursor), arrangement_(arrangement) {
    format_.extra_cell_fields = arrangement.extra_cell_fields;
    format_.states_rotations = arrangement.states_rotations;
  }

  Result<ParsedContext> parse() {
    for (size_t part = 0; part < arrangement_.attention_parts; ++part) {
      read_attention();
    }
    if (arrangement_.has_recurrent) {
      read_recurrent();
    }
    in_.expect(in_.is_at_end_of_context(), "bytes are left over");
    SC_TRY(in_.status());
    return ParsedContext{std::move(format_), std::move(map_)};
  }

 private:
  // Every part must end at the same token.
  void note_length(uint64_t length) {
    in_.expect(length <= model::kMaxPromptTokens, "a position is out of range");
    in_.expect(map_.length == 0 || map_.length == length, "its parts end at different positions");
    map_.length = length;
  }

  void read_attention() {
    AttentionPart part{.streams = in_.read()};
    std::vector<uint32_t>& positions = map_.parts.emplace_back().positions;
    in_.expect(part.streams > 0 && part.streams <= kMaxStreams, "the number of streams is out of range");
    for (uint32_t stream = 0; stream < part.streams && in_.is_good(); ++stream) {
      const uint32_t cells = in_.read();
      if (cells > 0 && in_.expect(positions.empty(), "it has several sequences") && in_.has(cells, 12)) {
        positions.resize(cells);
        std::ranges::generate(positions, [&] { return read_cell(); });
        note_length(uint64_t{std::ranges::max(positions)} + 1);
        read_layers(part, cells);
      }
    }
    in_.expect(!positions.empty(), "it is empty");
    format_.attention.push_back(std::move(part));
  }

  uint32_t read_cell() {
    const uint32_t position = in_.read();
    in_.expect(in_.read() == 1, "a cell isn't of one sequence");
    const bool has_token = format_.extra_cell_fields == 3;
    if (format_.extra_cell_fields > 0) {
      // A model that needs only the token leaves these at 0.
      const uint32_t x = in_.read();
      in_.expect(in_.read() == x && (x == position || (has_token && x == 0)), "a cell isn't of text");
    }
    in_.expect(!has_token || in_.read() != UINT32_MAX, "a cell isn't of text");
    in_.expect(in_.read() < kMaxStreams, "a sequence id is out of range");
    return position;
  }

  void read_layers(AttentionPart& part, uint32_t cells) {
    const uint32_t transposed = in_.read();
    part.is_transposed = transposed == 1;
    part.layers = in_.read();
    in_.expect(transposed <= 1 && part.layers <= model::kMaxTensors, "the layers' header is out of range");
    if (format_.states_rotations) {
      std::ranges::generate(part.rotations, [&] { return in_.read(); });
    }
    for (uint32_t run = 0; in_.is_good() && run < part.layers * (arrangement_.has_values ? 2 : 1); ++run) {
      part.runs.push_back(read_run(cells, part.is_transposed && run >= part.layers));
      in_.expect(part.runs.back().row_bytes > 0, "a layer's rows are empty");
    }
  }

  Run read_run(uint32_t cells, bool is_transposed) {
    Run run{.type = in_.read<int32_t>()};
    if (is_transposed) {
      run.transposed_element_bytes = in_.read();
      run.row_bytes = uint64_t{run.transposed_element_bytes} * in_.read();
    } else {
      run.row_bytes = in_.read<uint64_t>();
    }
    map_.parts.back().offsets.push_back(in_.offset());
    in_.expect(run.type >= 0 && run.type < 256 && run.row_bytes < kMaxRowBytes,
               "a row's size is out of range");
    in_.skip(cells, run.row_bytes);
    return run;
  }

  void read_recurrent() {
    in_.expect(in_.read() == 1, "its recurrent part hasn't one cell");
    const uint32_t position = in_.read();
    map_.parts.push_back({.positions = {position}});
    note_length(uint64_t{position} + 1);
    in_.expect(in_.read<uint64_t>() == 0, "its recurrent part is transposed, or of several sequences");
    format_.model_layers = in_.read();
    in_.expect(format_.model_layers <= model::kMaxTensors, "the number of layers is out of range");
    // Only recurrent layers follow, and nothing says how many there are.
    while (in_.is_good() && !in_.is_at_end_of_context() &&
           format_.recurrent.size() < 2 * size_t{format_.model_layers}) {
      format_.recurrent.push_back(read_run(1, false));
    }
    in_.expect(!format_.recurrent.empty() && format_.recurrent.size() % 2 == 0,
               "a recurrent tensor is missing");
  }

  Cursor& in_;
  Arrangement arrangement_;
  ContextFormat format_;
  ContextMap map_;
};

Result<ParsedContext> discover_context(Cursor& in) {
  std::vector<Arrangement> arrangements = {{.has_recurrent = true}};
  for (const uint32_t fields : {0, 2, 3}) {
    for (unsigned choices = 0; choices < 16; ++choices) {
      arrangements.push_back(
          {1 + (choices & 1), (choices & 2) != 0, fields, (choices & 4) != 0, (choices & 8) != 0});
    }
  }
  const Cursor start = in;
  std::optional<ParsedContext> found;
  for (const Arrangement& arrangement : arrangements) {
    Cursor attempt = start;
    Result<ParsedContext> parsed = ContextParser(attempt, arrangement).parse();
    if (parsed && found && found->format != parsed->format) {
      return util::invalid("llama.cpp's state can be read in more than one way");
    }
    // The arrangement that gets furthest gives the most telling error.
    if (parsed || (!found && attempt.offset() >= in.offset())) {
      in = attempt;
    }
    if (parsed) {
      found = *std::move(parsed);
    }
  }
  SC_TRY(in.status());
  return *std::move(found);
}

Error unlike_the_sample() {
  return util::invalid("llama.cpp's state has other layers, types or streams than the sample had");
}

// A checkpoint leaves out the full layers.
Result<ContextMap> parse_partial_context(Cursor in, ContextFormat format) {
  Arrangement arrangement = arrangement_of(format);
  const bool has_full = !format.attention.empty();
  if (has_full) {
    format.attention.erase(format.attention.begin());
    --arrangement.attention_parts;
  }
  in.skip(in.left() > 0 ? 1 : 0, kBufferHeaderBytes);
  SC_ASSIGN(ParsedContext parsed, ContextParser(in, arrangement).parse());
  if (parsed.format != format) {
    return unlike_the_sample();
  }
  parsed.map.parts.insert(parsed.map.parts.begin(), has_full ? 1 : 0, {});
  return std::move(parsed.map);
}

class StateParser {
 public:
  // Without a format, it discovers one.
  StateParser(util::Bytes state, const StateFormat* expected) : in_(state), expected_(expected) {}

  Result<ParsedState> parse() {
    read_header();
    SC_TRY(in_.status());
    SC_TRY(read_context(in_));
    const std::vector<UnreadCheckpoint> checkpoints = find_checkpoints();
    SC_TRY(read_draft());
    in_.expect(in_.left() == 0, "bytes are left over");
    in_.expect(format_.file_version == 0 || map_.tokens.size() == map_.contexts.front().length,
               "its tokens and positions disagree");
    SC_TRY(in_.status());
    if (expected_ != nullptr && format_ != *expected_) {
      return unlike_the_sample();
    }
    for (const UnreadCheckpoint& checkpoint : checkpoints) {
      // The state is of use without it.
      if (Result<CheckpointMap> map = read_checkpoint(checkpoint)) {
        map_.checkpoints.push_back(*std::move(map));
      }
    }
    map_.bytes = in_.offset();
    return ParsedState{std::move(format_), std::move(map_)};
  }

 private:
  struct UnreadCheckpoint {
    uint64_t length = 0;
    std::array<Cursor, 2> contexts;
  };

  void read_header() {
    const uint32_t magic = in_.read();
    in_.expect(magic == kSlotFileMagic || magic == kBufferMagic,
               "it is neither a slot file nor a sequence's data");
    const uint32_t version_or_sequence = in_.read();
    if (magic != kSlotFileMagic) {
      return;
    }
    format_.file_version = version_or_sequence;
    in_.expect(format_.file_version >= kOldestFileVersion && format_.file_version <= kNewestFileVersion,
               fmt::format("its version is {}, and only {} to {} are known", format_.file_version,
                           kOldestFileVersion, kNewestFileVersion));
    const uint32_t words = in_.read();
    format_.packs_tokens = words > 0 && in_.is_at(kPackedTokensMark);
    if (format_.packs_tokens) {
      read_section_header();
    }
    const uint32_t count = format_.packs_tokens ? in_.read() : words;
    if (in_.has(count, sizeof(uint32_t))) {
      map_.tokens.resize(count);
      std::ranges::generate(map_.tokens, [&] { return in_.read(); });
    }
    in_.expect(!format_.packs_tokens || (in_.read() == 0 && words - kPackedTokensWords == count),
               "it has media");
  }

  void read_section_header() {
    in_.read();
    in_.expect(in_.read() == kSectionVersion, "a section has an unknown version");
  }

  Status read_context(Cursor& in) {
    const size_t number = format_.contexts.size();
    if (expected_ != nullptr && number >= expected_->contexts.size()) {
      return unlike_the_sample();
    }
    SC_ASSIGN(ParsedContext parsed,
              expected_ == nullptr ? discover_context(in)
                                   : ContextParser(in, arrangement_of(expected_->contexts[number])).parse());
    format_.contexts.push_back(std::move(parsed.format));
    map_.contexts.push_back(std::move(parsed.map));
    return {};
  }

  // They come before the draft's context, whose format they need.
  std::vector<UnreadCheckpoint> find_checkpoints() {
    std::vector<UnreadCheckpoint> checkpoints;
    if (!in_.is_at(kCheckpointsMagic)) {
      return checkpoints;
    }
    read_section_header();
    const uint32_t count = in_.read();
    in_.expect(count <= kMaxCheckpoints, "it has too many checkpoints");
    while (in_.is_good() && checkpoints.size() < count) {
      const auto length = in_.read<uint64_t>();
      in_.skip(2, sizeof(uint32_t));  // the least and greatest position
      checkpoints.push_back({length, {in_.read_sized(), in_.read_sized()}});
      in_.read_sized();  // as in read_draft()
    }
    return checkpoints;
  }

  Result<CheckpointMap> read_checkpoint(const UnreadCheckpoint& checkpoint) const {
    CheckpointMap map{checkpoint.length};
    for (size_t context = 0; context < format_.contexts.size(); ++context) {
      SC_ASSIGN(map.contexts.emplace_back(),
                parse_partial_context(checkpoint.contexts[context], format_.contexts[context]));
    }
    return map;
  }

  Status read_draft() {
    map_.has_draft_section = in_.is_at(kDraftMagic);
    if (!map_.has_draft_section) {
      return {};
    }
    read_section_header();
    Cursor draft = in_.read_sized();
    in_.read_sized();  // what the drafter carries over from the last token, which one draft can do without
    if (draft.left() <= kBufferHeaderBytes) {
      return {};
    }
    draft.skip(1, kBufferHeaderBytes);
    return read_context(draft);
  }

  Cursor in_;
  const StateFormat* expected_;
  StateFormat format_;
  StateMap map_;
};

class Writer {
 public:
  Writer(std::byte* out, const uint32_t* tokens, uint32_t length)
      : out_(out), tokens_(tokens), length_(length) {}

  uint64_t bytes() const { return bytes_; }

  template <class Number = uint32_t>
  void write(std::type_identity_t<Number> number) {
    if (out_ != nullptr) {
      std::memcpy(out_ + bytes_, &number, sizeof number);
    }
    bytes_ += sizeof number;
  }

  void write_buffer_header() {
    write(kBufferMagic);
    write(0);
  }

  void write_file_header(const StateFormat& format) {
    write(kSlotFileMagic);
    write(format.file_version);
    if (format.packs_tokens) {
      write(length_ + kPackedTokensWords);
      write(kPackedTokensMark);
      write(kSectionVersion);
    }
    write(length_);
    for (uint32_t position = 0; position < length_; ++position) {
      write_token(position);
    }
    if (format.packs_tokens) {
      write(0);  // media
    }
  }

  ContextMap write_context(const ContextFormat& format, uint64_t window_cells) {
    ContextMap map{length_};
    for (const AttentionPart& part : format.attention) {
      const auto cells =
          static_cast<uint32_t>(std::min<uint64_t>(length_, map.parts.empty() ? length_ : window_cells));
      map.parts.push_back(write_attention(format, part, cells));
    }
    if (format.model_layers > 0) {
      write(1);
      write(length_ - 1);
      write<uint64_t>(0);
      write(format.model_layers);
      map.parts.push_back(write_runs(format.recurrent, 1));
    }
    return map;
  }

 private:
  void write_token(uint32_t position) { write(out_ == nullptr ? 0 : tokens_[position]); }

  PartMap write_runs(const std::vector<Run>& runs, uint64_t cells) {
    PartMap map;
    for (const Run& run : runs) {
      write<int32_t>(run.type);
      if (run.transposed_element_bytes > 0) {
        write(run.transposed_element_bytes);
        write(static_cast<uint32_t>(run.row_bytes / run.transposed_element_bytes));
      } else {
        write<uint64_t>(run.row_bytes);
      }
      map.offsets.push_back(bytes_);
      bytes_ += cells * run.row_bytes;
    }
    return map;
  }

  // llama.cpp takes the cells from any stream, and puts them in the target sequence's.
  PartMap write_attention(const ContextFormat& format, const AttentionPart& part, uint32_t cells) {
    write(part.streams);
    write(cells);
    for (uint32_t position = length_ - cells; position < length_; ++position) {
      write(position);
      write(1);
      if (format.extra_cell_fields > 0) {
        write(position);
        write(position);
      }
      if (format.extra_cell_fields == 3) {
        write_token(position);
      }
      write(0);
    }
    write(part.is_transposed ? 1 : 0);
    write(part.layers);
    if (format.states_rotations) {
      write(part.rotations[0]);
      write(part.rotations[1]);
    }
    PartMap map = write_runs(part.runs, cells);
    for (uint32_t stream = 1; stream < part.streams; ++stream) {
      write(0);
    }
    return map;
  }

  std::byte* out_;
  const uint32_t* tokens_;
  uint32_t length_;
  uint64_t bytes_ = 0;
};

}  // namespace

Result<ParsedState> discover_state(util::Bytes state) {
  return StateParser(state, nullptr).parse();
}

Result<StateMap> parse_state(util::Bytes state, const StateFormat& format) {
  SC_ASSIGN(ParsedState parsed, StateParser(state, &format).parse());
  return std::move(parsed.map);
}

StateMap write_state(const StateFormat& format, uint64_t length, const std::vector<uint64_t>& window_cells,
                     const uint32_t* tokens, std::byte* out) {
  Writer writer(out, tokens, static_cast<uint32_t>(length));
  if (format.file_version == 0) {
    writer.write_buffer_header();
  } else {
    writer.write_file_header(format);
  }
  StateMap map{.contexts = {writer.write_context(format.contexts[0], window_cells[0])}};
  if (format.contexts.size() > 1) {
    Writer sizer(nullptr, nullptr, static_cast<uint32_t>(length));
    sizer.write_context(format.contexts[1], window_cells[1]);
    writer.write(kDraftMagic);
    writer.write(kSectionVersion);
    writer.write<uint64_t>(kBufferHeaderBytes + sizer.bytes());
    writer.write_buffer_header();
    map.contexts.push_back(writer.write_context(format.contexts[1], window_cells[1]));
    writer.write<uint64_t>(0);
  }
  map.bytes = writer.bytes();
  return map;
}

}  // namespace statecache::llama
