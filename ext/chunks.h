// Splits text into chunks, the spans that no merge crosses.
//
// A chunk is an optional space and a run of word bytes (letters, digits, non-ASCII); or an optional
// space and a run of other bytes; or a run of ASCII white space. So a chunk starts wherever the
// kind of byte changes, except after a lone space, and that is a few bit operations on 64 bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

// SSE2 and NEON are part of x86-64 and AArch64, so nothing is chosen at run time.
#if defined(__SSE2__) && !defined(BPE_NO_SIMD)
#define BPE_SSE2
#include <emmintrin.h>
#elif defined(__aarch64__) && !defined(BPE_NO_SIMD)
#define BPE_NEON
#include <arm_neon.h>
#endif

namespace bpe {

constexpr bool is_white(uint8_t byte) { return byte == ' ' || uint8_t(byte - '\t') < 5; }

constexpr bool is_word(uint8_t byte) {
  return byte >= 0x80 || uint8_t((byte | 0x20) - 'a') < 26 || uint8_t(byte - '0') < 10;
}

// The first place at or after `from` where text can be cut without changing its chunks, whatever
// stands before and after it; the size of the text if there is none.
inline size_t next_cut(std::string_view text, size_t from) {
  for (size_t at = std::max<size_t>(from, 1); at < text.size(); ++at) {
    const uint8_t before = text[at - 1], after = text[at];
    const bool changes = is_word(before) != is_word(after) || is_white(before) != is_white(after);
    if (changes && before != ' ') return at;
  }
  return text.size();
}

namespace detail {

constexpr size_t kBlock = 64;

// One bit for each byte of a block.
struct Kinds {
  uint64_t word = 0, white = 0, space = 0;
};

#if defined(BPE_SSE2)
inline Kinds classify(const char* block) {
  const auto within = [](__m128i bytes, int first, int count) {  // SSE2 compares only signed bytes
    const __m128i shifted = _mm_add_epi8(bytes, _mm_set1_epi8(char(0x80 - first)));
    return _mm_cmplt_epi8(shifted, _mm_set1_epi8(char(0x80 + count)));
  };
  Kinds kinds;
  for (size_t at = 0; at < kBlock; at += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block + at));
    const __m128i letter = within(_mm_or_si128(bytes, _mm_set1_epi8(0x20)), 'a', 26);
    const __m128i word = _mm_or_si128(bytes, _mm_or_si128(letter, within(bytes, '0', 10)));
    const __m128i space = _mm_cmpeq_epi8(bytes, _mm_set1_epi8(' '));
    kinds.word |= uint64_t(_mm_movemask_epi8(word)) << at;
    kinds.white |= uint64_t(_mm_movemask_epi8(_mm_or_si128(space, within(bytes, '\t', 5)))) << at;
    kinds.space |= uint64_t(_mm_movemask_epi8(space)) << at;
  }
  return kinds;
}
#elif defined(BPE_NEON)
inline Kinds classify(const char* block) {
  const auto within = [](uint8x16_t bytes, uint8_t first, uint8_t count) {
    return vcltq_u8(vsubq_u8(bytes, vdupq_n_u8(first)), vdupq_n_u8(count));
  };
  const auto bits = [](const uint8x16_t (&lanes)[4]) {  // NEON has no movemask
    const uint8x16_t bit = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    const uint8x16_t sums = vpaddq_u8(vpaddq_u8(vandq_u8(lanes[0], bit), vandq_u8(lanes[1], bit)),
                                      vpaddq_u8(vandq_u8(lanes[2], bit), vandq_u8(lanes[3], bit)));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
  };
  uint8x16_t word[4], white[4], space[4];
  for (size_t i = 0; i < 4; ++i) {
    const uint8x16_t bytes = vld1q_u8(reinterpret_cast<const uint8_t*>(block) + 16 * i);
    const uint8x16_t letter = within(vorrq_u8(bytes, vdupq_n_u8(0x20)), 'a', 26);
    word[i] = vorrq_u8(within(bytes, 0x80, 0x80), vorrq_u8(letter, within(bytes, '0', 10)));
    space[i] = vceqq_u8(bytes, vdupq_n_u8(' '));
    white[i] = vorrq_u8(space[i], within(bytes, '\t', 5));
  }
  return {bits(word), bits(white), bits(space)};
}
#else
inline Kinds classify(const char* block) {
  Kinds kinds;
  for (size_t at = 0; at < kBlock; ++at) {
    kinds.word |= uint64_t(is_word(block[at])) << at;
    kinds.white |= uint64_t(is_white(block[at])) << at;
    kinds.space |= uint64_t(block[at] == ' ') << at;
  }
  return kinds;
}
#endif

// Finds the chunk starts of consecutive blocks, carrying the last byte's kind from one to the next.
class Starts {
 public:
  uint64_t next(const char* block, size_t size) {
    if (size >= kBlock) return next(classify(block));
    char padded[kBlock] = {};
    std::memcpy(padded, block, size);
    return next(classify(padded)) & ((uint64_t(1) << size) - 1);
  }

 private:
  uint64_t next(Kinds kinds) {
    const uint64_t changes =
        (kinds.word ^ (kinds.word << 1 | word_)) | (kinds.white ^ (kinds.white << 1 | white_));
    const uint64_t leading_space = kinds.space & changes;
    const uint64_t starts = changes & ~(leading_space << 1 | leading_space_);
    word_ = kinds.word >> 63;
    white_ = kinds.white >> 63;
    leading_space_ = leading_space >> 63;
    return starts;
  }

  uint64_t word_ = 0, white_ = 0, leading_space_ = 1;  // so that no start is reported at byte 0
};

// Without -mpopcnt, the compiler's builtin is a library call.
constexpr size_t count_bits(uint64_t bits) {
  bits -= bits >> 1 & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
  return ((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

// Appends the addresses of the set bits. It writes past the last of them, up to kBlock entries in
// all, because a loop of exactly the right length would be mispredicted in most blocks.
inline uintptr_t* append_addresses(uint64_t bits, const char* block, uintptr_t* out) {
  uintptr_t* const end = out + count_bits(bits);
  const auto append_four = [&] {
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i, bits &= bits - 1)
      *out++ = uintptr_t(block) + unsigned(__builtin_ctzll(bits | uint64_t(1) << 63));
  };
#pragma GCC unroll 5
  for (size_t i = 0; i < 5; ++i) append_four();
  while (bits) append_four();
  return end;
}

}  // namespace detail

// Consecutive chunks. Handing over many at once lets a caller prefetch for all before it uses any.
struct Chunks {
  static constexpr size_t kWindow = 16 * detail::kBlock;
  static constexpr size_t kMaxSize = kWindow + 1;

  std::string_view operator[](size_t i) const {
    return {reinterpret_cast<const char*>(bounds[i]), bounds[i + 1] - bounds[i]};
  }

  const uintptr_t* bounds;
  size_t size;
};

// Calls visit(chunks) until it has been given every chunk of the text, in order.
template <class Visit>
inline void for_all_chunks(std::string_view text, Visit&& visit) {
  uintptr_t bounds[Chunks::kMaxSize + 1];
  bounds[0] = uintptr_t(text.data());
  detail::Starts starts;
  for (size_t at = 0; at < text.size();) {
    uintptr_t* end = bounds + 1;
    for (const size_t stop = std::min(at + Chunks::kWindow, text.size()); at < stop;) {
      const char* const block = text.data() + at;
      end = detail::append_addresses(starts.next(block, text.size() - at), block, end);
      at += detail::kBlock;
    }
    if (at >= text.size()) *end++ = uintptr_t(text.data() + text.size());
    visit(Chunks{bounds, size_t(end - bounds - 1)});
    bounds[0] = end[-1];
  }
}

}  // namespace bpe
