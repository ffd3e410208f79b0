// Splits lines of JSON into their shapes and their numbers. A feed has few shapes, so Python need only parse those.
//
// A shape is its line with a placeholder for each value that changes from message to message:
//   NaN        a plain number over 0, quoted or not
//   Infinity   an array of levels, each two plain numbers
//   -Infinity  a negative number or a UUID
// Nothing else is checked here. If a shape is valid JSON, then so is each line that has it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace leadline {

class JsonLines {
 public:
  static constexpr int64_t kNoShape = -1, kSkipped = -2;
  static constexpr size_t kMarkWithin = 120;  // bytes from a line's start

  std::vector<std::string> shapes;
  std::vector<std::array<int64_t, 4>> lines;  // the start and the stop in the text, the shape, and the first value
  // For each placeholder: its first number, how many it has, that number's whole part or -1 if that is too large, and
  // its fraction in units of 1e-9 or -1 if it has no point.
  std::vector<std::array<int64_t, 4>> values;
  std::string numbers;                 // their text, end to end
  std::vector<int32_t> offsets = {0};  // as in an Arrow array

  // The text must end with a line feed, which stops every scan. Lines with `mark` near their start are skipped.
  JsonLines(std::string_view text, std::string_view mark) {
    numbers.resize(text.size() + kCopyBytes), shape_.resize(kMaxShape + 2 * kCopyBytes);
    offsets.reserve(text.size() / 8), values.reserve(text.size() / 32);
    for (size_t start = 0, stop; start < text.size(); start = stop + 1) {
      stop = text.find('\n', start), text_end_ = text.data() + text.size();
      const std::string_view top = text.substr(start, std::min(stop - start, kMarkWithin));
      const bool skips = !mark.empty() && memmem(top.data(), top.size(), mark.data(), mark.size());
      const int64_t first_value = int64_t(values.size());
      lines.push_back({int64_t(start), int64_t(stop), skips ? kSkipped : split(text.data() + start), first_value});
    }
    numbers.resize(offsets.back());
  }

 private:
  static constexpr std::ptrdiff_t kMaxShape = 1 << 16, kCopyBytes = 32;

  static bool is_digit(char c) { return c >= '0' && c <= '9'; }

  static const char* after_digits(const char* at) {
    while (is_digit(*at)) ++at;
    return at;
  }

  // Returns the end of a number with no sign, exponent or leading zero, or null if none starts here.
  static const char* after_plain(const char* at) {
    if (!is_digit(*at) || (*at == '0' && is_digit(at[1]))) return nullptr;
    at = after_digits(at);
    if (*at == '.' && is_digit(at[1])) at = after_digits(at + 1);
    return (*at | 0x20) == 'e' || *at == '.' ? nullptr : at;
  }

  static bool is_zero(const char* at, const char* end) {
    while (at != end && (*at == '0' || *at == '.')) ++at;
    return at == end;
  }

  static bool is_uuid(const char* at, const char* end) {
    if (end - at != 36) return false;
    for (int i = 0; i < 36; ++i) {
      const bool is_hex = is_digit(at[i]) || (at[i] >= 'a' && at[i] <= 'f');
      if (i == 8 || i == 13 || i == 18 || i == 23 ? at[i] != '-' : !is_hex) return false;
    }
    return true;
  }

  // A copy of a fixed length takes two instructions. The targets have room for what it adds.
  void copy(char* to, const char* at, const char* end) const {
    if (end - at <= kCopyBytes && text_end_ - at >= kCopyBytes) {
      std::memcpy(to, at, kCopyBytes);
    } else {
      std::memcpy(to, at, end - at);
    }
  }

  void add_number(const char* at, const char* end) {
    copy(numbers.data() + offsets.back(), at, end);
    offsets.push_back(offsets.back() + int32_t(end - at));
  }

  void add_value(const char* at, const char* end) {
    uint64_t whole = 0;
    int64_t fraction = -1;
    const char* digit = at;
    for (; digit != end && *digit != '.'; ++digit) whole = 10 * whole + (*digit - '0');
    const bool fits = digit - at <= 19 && whole <= INT64_MAX;
    if (digit != end) {
      fraction = 0;
      for (int i = 0; i < 9; ++i) fraction = 10 * fraction + (end - digit > 1 ? *++digit - '0' : 0);
    }
    values.push_back({int64_t(offsets.size()) - 1, 1, fits ? int64_t(whole) : -1, fraction});
    add_number(at, end);
  }

  // Each of these returns the end of what it has read, or null if something else is there.
  static const char* expect(const char* at, char wanted) {
    if (!at) return nullptr;
    while (*at == ' ') ++at;
    return *at == wanted ? at + 1 : nullptr;
  }

  const char* read_number(const char* at) {
    if (!at) return nullptr;
    while (*at == ' ') ++at;
    const bool is_quoted = *at == '"';
    const char* end = after_plain(at + is_quoted);
    if (!end || (is_quoted && *end != '"')) return nullptr;
    add_number(at + is_quoted, end);
    return end + is_quoted;
  }

  const char* read_levels(const char* at) {
    const size_t first = offsets.size() - 1;
    for (const char* next = at + 1; at && next; next = expect(at, ',')) {
      at = expect(read_number(expect(read_number(expect(next, '[')), ',')), ']');
    }
    if (!(at = expect(at, ']'))) return offsets.resize(first + 1), nullptr;
    values.push_back({int64_t(first), int64_t(offsets.size() - 1 - first), -1, -1});
    return at;
  }

  // Returns the index of the line's shape. It has none if a placeholder could be mistaken, or if it is very long.
  int64_t split(const char* at) {
    char* out = shape_.data();
    const auto put = [&](std::string_view word) { std::memcpy(out, word.data(), word.size()), out += word.size(); };
    for (const char* end; *at != '\n'; at = end) {
      if (out - shape_.data() > kMaxShape || *at == 'N' || *at == 'I') return kNoShape;
      const bool is_quoted = *at == '"';
      const char *first = at + is_quoted, *last = first;
      if (is_quoted) {
        while (*last != '"' && *last != '\n' && *last != '\\') ++last;
        if (*last != '"') return kNoShape;
      } else if (is_digit(*at) || *at == '-') {
        while (is_digit(*last) || *last == '.' || *last == '-' || *last == '+' || (*last | 0x20) == 'e') ++last;
      } else if (*at == '[' && (end = read_levels(at))) {
        put("Infinity");
        continue;
      } else {
        *out++ = *at, end = at + 1;
        continue;
      }
      end = last + is_quoted;
      if (after_plain(first) == last && !is_zero(first, last)) {
        add_value(first, last), put("NaN");
      } else if ((*first == '-' && after_plain(first + 1) == last) || (is_quoted && is_uuid(first, last))) {
        values.push_back({0, 0, -1, -1}), put("-Infinity");
      } else if (out - shape_.data() + (end - at) <= kMaxShape) {
        copy(out, at, end), out += end - at;
      } else {
        return kNoShape;
      }
    }
    key_.assign(shape_.data(), out);
    const auto [found, is_new] = index_of_shape_.try_emplace(key_, int64_t(shapes.size()));
    if (is_new) shapes.push_back(key_);
    return found->second;
  }

  const char* text_end_ = nullptr;
  std::string shape_, key_;
  std::unordered_map<std::string, int64_t> index_of_shape_;
};

}  // namespace leadline
