// The two passes over a text file that would otherwise keep the encoder's threads waiting.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "chunks.h"

namespace bpe {

// The size of the well-formed UTF-8 character that `text` starts with, which is not ASCII; else 0.
inline size_t character_size(std::string_view text) {
  const uint8_t lead = text[0];
  const size_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < size) return 0;
  // Narrower second bytes exclude overlong forms, surrogates and code points past U+10FFFF.
  const uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  const uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  if (uint8_t(text[1]) < lowest || uint8_t(text[1]) > highest) return 0;
  for (size_t i = 2; i < size; ++i)
    if ((text[i] & 0xc0) != 0x80) return 0;
  return size;
}

inline bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    uint64_t words[4];
    while (text.size() > sizeof words) {
      std::memcpy(words, text.data(), sizeof words);
      if ((words[0] | words[1] | words[2] | words[3]) & 0x8080808080808080) break;
      text.remove_prefix(sizeof words);
    }
    for (size_t i = 0; i < sizeof words && !text.empty(); ++i) {
      const size_t size = uint8_t(text[0]) < 0x80 ? 1 : character_size(text);
      if (size == 0) return false;
      text.remove_prefix(size);
    }
  }
  return true;
}

// The number of line feeds, if the text is whole UTF-8 with no zero byte and no carriage return.
inline std::optional<size_t> count_clean_lines(std::string_view text) {
  constexpr size_t kStride = 240;  // a byte holds the count, so the compiler vectorizes in bytes
  size_t lines = 0;
  for (size_t start = 0; start < text.size(); start += kStride) {
    uint8_t feeds = 0, unclean = 0;
    for (const char byte : text.substr(start, kStride)) {
      feeds += byte == '\n';
      unclean |= (byte == '\0') | (byte == '\r');
    }
    if (unclean) return std::nullopt;
    lines += feeds;
  }
  return is_utf8(text) ? std::optional(lines) : std::nullopt;
}

// What stands between the separators, without white space around it, unless that leaves nothing.
inline std::vector<std::string_view> split_stripped(std::string_view text,
                                                    std::string_view separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    std::string_view part = separator.empty() ? text : text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), part.size() + separator.size()));
    while (!part.empty() && is_white(part.front())) part.remove_prefix(1);
    while (!part.empty() && is_white(part.back())) part.remove_suffix(1);
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

}  // namespace bpe
