#include "llama/state_format.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "model/limits.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::llama {
namespace {

constexpr uint32_t kSlotFileMagic = 0x67677371;
constexpr uint32_t kSlotFileVersion = 2;
constexpr uint32_t kBufferMagic = 0xaf143cd8;
constexpr uint32_t kMaxStreams = 4096;
constexpr uint64_t kMaxRowBytes = uint64_t{1} << 31;

struct Arrangement {
  size_t attention_parts = 0;
  bool has_recurrent = false;
  bool has_mrope = false;
  bool has_values = true;
};

// After the first fault every read gives 0, so loops end and callers check once.
class Parser {
 public:
  Parser(util::Bytes state, Arrangement arrangement) : state_(state), arrangement_(arrangement) {
    format_.has_mrope = arrangement.has_mrope;
  }

  size_t offset() const { return offset_; }

  Result<ParsedState> parse() {
    read_header();
    for (size_t part = 0; part < arrangement_.attention_parts; ++part) {
      read_attention();
    }
    if (arrangement_.has_recurrent) {
      read_recurrent();
    }
    expect(offset_ == state_.size(), "bytes are left over");
    expect(!format_.is_slot_file || map_.tokens.size() == map_.length, "its tokens and positions disagree");
    if (fault_) {
      return *fault_;
    }
    map_.bytes = offset_;
    return ParsedState{std::move(format_), std::move(map_)};
  }

 private:
  bool expect(bool holds, std::string_view otherwise) {
    if (!holds && !fault_) {
      fault_ = util::invalid("llama.cpp's state of {} bytes is refused at byte {}: {}", state_.size(),
                             offset_, otherwise);
    }
    return !fault_;
  }

  bool has(uint64_t count, uint64_t bytes_each) {
    return expect(bytes_each == 0 || count <= (state_.size() - offset_) / bytes_each, "it ends early");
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

  void read_header() {
    const uint32_t magic = read();
    format_.is_slot_file = magic == kSlotFileMagic;
    expect(format_.is_slot_file || magic == kBufferMagic, "it is neither a slot file nor a sequence's data");
    const uint32_t version_or_sequence = read();
    if (!format_.is_slot_file) {
      return;
    }
    expect(version_or_sequence == kSlotFileVersion,
           fmt::format("its version is {}, and only {} is known", version_or_sequence, kSlotFileVersion));
    const uint32_t count = read();
    if (has(count, sizeof(uint32_t))) {
      map_.tokens.resize(count);
      std::ranges::generate(map_.tokens, [&] { return read(); });
    }
  }

  // Every part must end at the same token.
  void note_length(uint64_t length) {
    expect(length <= model::kMaxPromptTokens, "a position is out of range");
    expect(map_.length == 0 || map_.length == length, "its parts end at different positions");
    map_.length = length;
  }

  void read_attention() {
    AttentionPart part{.streams = read()};
    std::vector<uint32_t> positions;
    expect(part.streams > 0 && part.streams <= kMaxStreams, "the number of streams is out of range");
    for (uint32_t stream = 0; stream < part.streams && !fault_; ++stream) {
      const uint32_t cells = read();
      if (cells > 0 && expect(positions.empty(), "it has several sequences") && has(cells, 12)) {
        positions.resize(cells);
        std::ranges::generate(positions, [&] { return read_cell(); });
        note_length(uint64_t{std::ranges::max(positions)} + 1);
        read_layers(part, cells);
      }
    }
    expect(!positions.empty(), "it is empty");
    format_.attention.push_back(std::move(part));
    map_.positions.push_back(std::move(positions));
  }

  uint32_t read_cell() {
    const uint32_t position = read();
    expect(read() == 1, "a cell isn't of one sequence");
    for (int axis = 0; axis < (format_.has_mrope ? 2 : 0); ++axis) {
      expect(read() == position, "a cell isn't of text");
    }
    expect(read() < kMaxStreams, "a sequence id is out of range");
    return position;
  }

  void read_layers(AttentionPart& part, uint32_t cells) {
    const uint32_t transposed = read();
    part.is_transposed = transposed == 1;
    part.layers = read();
    expect(transposed <= 1 && part.layers <= model::kMaxTensors, "the layers' header is out of range");
    for (uint32_t run = 0; !fault_ && run < part.layers * (arrangement_.has_values ? 2 : 1); ++run) {
      part.runs.push_back(read_run(cells, part.is_transposed && run >= part.layers));
      expect(part.runs.back().row_bytes > 0, "a layer's rows are empty");
    }
  }

  Run read_run(uint32_t cells, bool is_transposed) {
    Run run{.type = read<int32_t>()};
    if (is_transposed) {
      run.transposed_element_bytes = read();
      run.row_bytes = uint64_t{run.transposed_element_bytes} * read();
    } else {
      run.row_bytes = read<uint64_t>();
    }
    map_.offsets.push_back(offset_);
    if (expect(run.type >= 0 && run.type < 256 && run.row_bytes < kMaxRowBytes,
               "a row's size is out of range") &&
        has(cells, run.row_bytes)) {
      offset_ += cells * run.row_bytes;
    }
    return run;
  }

  void read_recurrent() {
    expect(read() == 1, "its recurrent part hasn't one cell");
    note_length(uint64_t{read()} + 1);
    expect(read<uint64_t>() == 0, "its recurrent part is transposed, or of several sequences");
    format_.model_layers = read();
    expect(format_.model_layers <= model::kMaxTensors, "the number of layers is out of range");
    // Only recurrent layers follow, and nothing says how many there are.
    while (!fault_ && offset_ < state_.size() &&
           format_.recurrent.size() < 2 * size_t{format_.model_layers}) {
      format_.recurrent.push_back(read_run(1, false));
    }
    expect(!format_.recurrent.empty() && format_.recurrent.size() % 2 == 0, "a recurrent tensor is missing");
  }

  util::Bytes state_;
  Arrangement arrangement_;
  size_t offset_ = 0;
  std::optional<Error> fault_;
  StateFormat format_;
  StateMap map_;
};

class Writer {
 public:
  explicit Writer(std::byte* out) : out_(out) {}

  template <class Number = uint32_t>
  void write(std::type_identity_t<Number> number) {
    if (out_ != nullptr) {
      std::memcpy(out_ + map_.bytes, &number, sizeof number);
    }
    map_.bytes += sizeof number;
  }

  void write_run(const Run& run, uint64_t cells) {
    write<int32_t>(run.type);
    if (run.transposed_element_bytes > 0) {
      write(run.transposed_element_bytes);
      write(static_cast<uint32_t>(run.row_bytes / run.transposed_element_bytes));
    } else {
      write<uint64_t>(run.row_bytes);
    }
    map_.offsets.push_back(map_.bytes);
    map_.bytes += cells * run.row_bytes;
  }

  // llama.cpp takes the cells from any stream, and puts them in the target sequence's.
  void write_attention(const AttentionPart& part, bool has_mrope, uint32_t length, uint32_t cells) {
    write(part.streams);
    write(cells);
    for (uint32_t position = length - cells; position < length; ++position) {
      write(position);
      write(1);
      if (has_mrope) {
        write(position);
        write(position);
      }
      write(0);
    }
    write(part.is_transposed ? 1 : 0);
    write(part.layers);
    for (const Run& run : part.runs) {
      write_run(run, cells);
    }
    for (uint32_t stream = 1; stream < part.streams; ++stream) {
      write(0);
    }
  }

  StateMap finish() { return std::move(map_); }

 private:
  std::byte* out_;
  StateMap map_;
};

}  // namespace

Result<ParsedState> discover_state(util::Bytes state) {
  std::vector<Arrangement> arrangements = {{.has_recurrent = true}};
  for (unsigned choices = 0; choices < 16; ++choices) {
    arrangements.push_back({1 + (choices & 1), (choices & 2) != 0, (choices & 4) != 0, (choices & 8) != 0});
  }
  std::optional<ParsedState> found;
  Error furthest_fault;
  size_t furthest = 0;
  for (const Arrangement& arrangement : arrangements) {
    Parser parser(state, arrangement);
    Result<ParsedState> parsed = parser.parse();
    if (parsed && found && found->format != parsed->format) {
      return util::invalid("llama.cpp's state of {} bytes can be read in more than one way", state.size());
    }
    if (parsed) {
      found = *std::move(parsed);
    } else if (parser.offset() >= furthest) {
      furthest = parser.offset();
      furthest_fault = parsed.error();
    }
  }
  if (!found) {
    return furthest_fault;
  }
  return *std::move(found);
}

Result<StateMap> parse_state(util::Bytes state, const StateFormat& format) {
  const bool has_values = std::ranges::any_of(
      format.attention, [](const AttentionPart& part) { return part.runs.size() > part.layers; });
  const Arrangement arrangement{format.attention.size(), format.model_layers > 0, format.has_mrope,
                                has_values};
  SC_ASSIGN(ParsedState parsed, Parser(state, arrangement).parse());
  if (parsed.format != format) {
    return util::invalid("llama.cpp's state has other layers, types or streams than the sample had");
  }
  return std::move(parsed.map);
}

StateMap write_state(const StateFormat& format, uint64_t length, uint64_t window_cells,
                     const uint32_t* tokens, std::byte* out) {
  const auto count = static_cast<uint32_t>(length);
  Writer writer(out);
  writer.write(format.is_slot_file ? kSlotFileMagic : kBufferMagic);
  writer.write(format.is_slot_file ? kSlotFileVersion : 0);
  if (format.is_slot_file) {
    writer.write(count);
    for (uint32_t index = 0; index < count; ++index) {
      writer.write(out == nullptr ? 0 : tokens[index]);
    }
  }
  for (size_t part = 0; part < format.attention.size(); ++part) {
    const auto cells = static_cast<uint32_t>(part == 0 ? length : std::min(length, window_cells));
    writer.write_attention(format.attention[part], format.has_mrope, count, cells);
  }
  if (format.model_layers > 0) {
    writer.write(1);
    writer.write(count - 1);
    writer.write<uint64_t>(0);
    writer.write(format.model_layers);
    for (const Run& run : format.recurrent) {
      writer.write_run(run, 1);
    }
  }
  return writer.finish();
}

}  // namespace statecache::llama
