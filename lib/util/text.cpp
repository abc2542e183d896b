#include "util/text.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <vector>

#include "util/fail.h"
#include "util/try.h"

namespace statecache::util {
namespace {

constexpr size_t kMaxQuotedBytes = 120;

struct Character {
  char32_t code = 0;
  size_t bytes = 0;
};

std::optional<Character> first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes == 0) {
    return Character{lead, 1};
  }
  if (bytes == 1 || bytes > 4 || bytes > text.size()) {
    return std::nullopt;
  }
  char32_t code = lead & (0x7FU >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    const auto next = static_cast<uint8_t>(text[i]);
    if ((next & 0xC0U) != 0x80U) {
      return std::nullopt;
    }
    code = code << 6U | (next & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  if (code < kSmallest[bytes] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
    return std::nullopt;
  }
  return Character{code, bytes};
}

bool is_control(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

// Swapping two neighbours counts as one edit, since that is the commonest slip.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> before(b.size() + 1);
  std::vector<size_t> previous(b.size() + 1);
  std::vector<size_t> current(b.size() + 1);
  std::iota(previous.begin(), previous.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    current[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      current[j] =
          std::min({previous[j] + 1, current[j - 1] + 1, previous[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        current[j] = std::min(current[j], before[j - 2] + 1);
      }
    }
    before.swap(previous);
    previous.swap(current);
  }
  return previous.back();
}

// The byte order mark tells iconv the order.
Result<std::string> from_utf16(std::string_view content) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return invalid("the text is UTF-16, which this system can't convert; save it as UTF-8");
  }
  std::string text(content.size() / 2 * 3, '\0');
  char* input = const_cast<char*>(content.data());  // which iconv only reads
  char* output = text.data();
  size_t input_left = content.size();
  size_t output_left = text.size();
  iconv(converter, &input, &input_left, &output, &output_left);
  iconv_close(converter);
  if (input_left > 0) {
    return invalid("the text starts as UTF-16 but isn't at byte {}", content.size() - input_left);
  }
  text.resize(text.size() - output_left);
  return text;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const auto character = first_character(text);
    if (!character) {
      return false;
    }
    text.remove_prefix(character->bytes);
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto character = first_character(text);
    const std::string_view bytes = text.substr(0, character ? character->bytes : 1);
    if (character && !is_control(character->code)) {
      result += bytes;
    } else {
      for (const char byte : bytes) {
        result += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
      }
    }
    text.remove_prefix(bytes.size());
  }
  return result;
}

std::string quote(std::string_view text) {
  return fmt::format("'{}{}'", printable(text.substr(0, kMaxQuotedBytes)),
                     text.size() > kMaxQuotedBytes ? "..." : "");
}

std::string to_lower(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') {
      letter = static_cast<char>(letter - 'A' + 'a');
    }
  }
  return result;
}

std::string to_hex(Bytes bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  for (const std::byte byte : bytes) {
    result += kDigits[std::to_integer<size_t>(byte) >> 4U];
    result += kDigits[std::to_integer<size_t>(byte) & 15U];
  }
  return result;
}

std::string suggestion(std::string_view word, std::span<const std::string_view> valid_words) {
  const std::string wanted = to_lower(word.substr(0, kMaxQuotedBytes));
  size_t best_distance = std::max<size_t>(2, wanted.size() / 3) + 1;
  std::string_view best;
  for (const std::string_view candidate : valid_words) {
    const size_t distance = edit_distance(wanted, to_lower(candidate));
    if (distance < best_distance && distance < candidate.size()) {
      best_distance = distance;
      best = candidate;
    }
  }
  return best.empty() ? "" : fmt::format("; did you mean {}?", quote(best));
}

Result<std::string> decode_text(std::string_view content) {
  const bool is_utf16 = content.starts_with("\xFF\xFE") || content.starts_with("\xFE\xFF");
  SC_ASSIGN(std::string text, is_utf16 ? from_utf16(content) : std::string(content));
  // A tool that takes a mark for text puts a second one before it.
  size_t mark_bytes = 0;
  while (std::string_view(text).substr(mark_bytes).starts_with("\xEF\xBB\xBF")) {
    mark_bytes += 3;
  }
  text.erase(0, mark_bytes);
  if (text.find('\0') != std::string::npos) {
    return invalid(
        "the text holds NUL bytes: it is binary, UTF-32, or UTF-16 without a byte order mark; save it as "
        "UTF-8");
  }
  if (!is_utf8(text)) {
    return invalid("the text isn't UTF-8; save it as UTF-8");
  }
  return text;
}

std::string format_bytes(uint64_t bytes) {
  constexpr std::array<std::string_view, 7> kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024; ++unit) {
    value /= 1024;
  }
  return fmt::format("{:.{}f} {}", value, unit == 0 ? 0 : 1, kUnits[unit]);
}

}  // namespace statecache::util
