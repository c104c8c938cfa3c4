// Compares the core with naive versions of itself on random input: fuzz SECONDS SEED.
//
// Tasks and caches are made tiny, so that short texts reach every seam. Inputs and outputs are
// allocated at their exact sizes, so that the address sanitizer sees a single byte too many.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>

#include "encoder.h"
#include "learner.h"
#include "scanning.h"

namespace {

using namespace bpe;
using Ids = std::vector<Id>;

uint64_t seed;
std::mt19937_64 random_bits;

size_t below(size_t limit) { return random_bits() % limit; }

void check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong %s; repeat it with SEED=%llu\n", what, (unsigned long long)seed);
  std::abort();
}

std::vector<char> random_text() {
  static const std::vector<std::vector<std::string_view>> kAlphabets = {
      {"a"},
      {"a", "b"},
      {"a", "b", " "},
      {"a", " ", "\n", "!", {"\0", 1}},
      {"the", " ", " cat", ".", "\r\n", "\t", "7", "<|>"},
      {"\xd0\xb6", "\xe2\x80\x9c", "\xf0\x9f\x99\x82", " ", "\n", "x", "<|>"},
      {},  // any byte
  };
  const auto& alphabet = kAlphabets[below(kAlphabets.size())];
  std::string text;
  for (const size_t size = below(size_t(1) << below(13)); text.size() < size;) {
    std::string piece(1, char(below(256)));
    if (!alphabet.empty()) piece = alphabet[below(alphabet.size())];
    for (size_t copies = below(50) ? 1 : below(100); copies > 0; --copies) text += piece;
  }
  if (below(4) == 0) text.resize(below(text.size() + 1));  // perhaps inside a character
  return {text.begin(), text.end()};
}

std::vector<Ids> naive_chunks(std::string_view text) {
  const auto kind = [&](size_t at) { return is_word(text[at]) ? 0 : is_white(text[at]) ? 1 : 2; };
  std::vector<Ids> chunks;
  for (size_t at = 0; at < text.size();) {
    Ids& chunk = chunks.emplace_back();
    if (text[at] == ' ' && at + 1 < text.size() && !is_white(text[at + 1]))
      chunk.push_back(text[at++]);
    for (const int run = kind(at); at < text.size() && kind(at) == run;)
      chunk.push_back(uint8_t(text[at++]));
  }
  return chunks;
}

void replace(Ids& ids, Merge pair, Id id) {
  size_t kept = 0;
  for (size_t at = 0; at < ids.size(); ++at) {
    const bool found = at + 1 < ids.size() && Merge(ids[at], ids[at + 1]) == pair;
    ids[kept++] = found ? id : ids[at];
    at += found;
  }
  ids.resize(kept);
}

std::vector<Merge> naive_learn(const Texts& texts, size_t limit) {
  std::map<Ids, size_t> distinct;
  for (std::string_view text : texts)
    for (const Ids& chunk : naive_chunks(text)) ++distinct[chunk];
  std::vector<std::pair<Ids, size_t>> chunks(distinct.begin(), distinct.end());
  std::vector<Merge> merges;
  while (merges.size() < limit) {
    std::map<Merge, size_t> counts;
    for (const auto& [ids, count] : chunks)
      for (size_t at = 1; at < ids.size(); ++at) counts[{ids[at - 1], ids[at]}] += count;
    if (counts.empty()) break;
    const auto rarer = [](const auto& a, const auto& b) { return a.second < b.second; };
    const Merge best = std::max_element(counts.begin(), counts.end(), rarer)->first;
    for (auto& chunk : chunks) replace(chunk.first, best, Id(kBytes + merges.size()));
    merges.push_back(best);
  }
  return merges;
}

Ids naive_encode(const Texts& texts, const std::vector<Merge>& merges, Id end) {
  Ids ids;
  for (std::string_view text : texts) {
    for (Ids& chunk : naive_chunks(text)) {
      for (size_t i = 0; i < merges.size(); ++i) replace(chunk, merges[i], Id(kBytes + i));
      ids.insert(ids.end(), chunk.begin(), chunk.end());
    }
    ids.push_back(end);
  }
  return ids;
}

template <class Out>
void check_encoder(const Texts& texts, const std::vector<Merge>& merges) {
  const Out end = Out(kBytes + merges.size());
  const Ids expected = naive_encode(texts, merges, end);
  Encoder<Out> encoder(merges, below(1 << 15), 1 + below(4000));
  for (int pass = 0; pass < 2; ++pass) {  // the second finds the caches warm
    std::vector<Out> out(encoder.capacity(texts));
    out.resize(encoder.encode(texts, end, below(4), out.data()));
    check(Ids(out.begin(), out.end()) == expected, "ids");
  }
}

// tests/tokenizer/test_scanning.py has Python's answers; this is mostly for the sanitizers.
void check_scanning(std::string_view text) {
  if (const auto lines = count_clean_lines(text))
    check(*lines == size_t(std::count(text.begin(), text.end(), '\n')), "line count");
  for (std::string_view part : split_stripped(text, "<|>"))
    check(!is_white(part.front()) && part.find("<|>") == part.npos, "part");
}

void run_case() {
  std::vector<std::vector<char>> buffers(below(6));
  Texts texts;
  for (auto& buffer : buffers) {
    buffer = random_text();
    texts.emplace_back(buffer.data(), buffer.size());
    check_scanning(texts.back());
  }

  const Texts seen(texts.begin(), texts.begin() + below(texts.size() + 1));
  const auto middle = seen.begin() + below(seen.size() + 1);
  Learner learner(1 + below(4000));
  learner.count({seen.begin(), middle}, below(4));
  learner.count({middle, seen.end()}, below(4));
  const size_t limit = below(size_t(1) << below(8));
  const std::vector<Merge> merges = learner.learn(limit);
  check(merges == naive_learn(seen, limit), "merges");

  below(2) ? check_encoder<uint16_t>(texts, merges) : check_encoder<uint32_t>(texts, merges);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return std::fputs("usage: fuzz SECONDS SEED\n", stderr), 2;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(std::atoi(argv[1]));
  size_t cases = 0;
  for (seed = std::strtoull(argv[2], nullptr, 10); std::chrono::steady_clock::now() < deadline;) {
    random_bits.seed(seed);
    run_case();
    ++seed, ++cases;
  }
  std::printf("%zu cases passed\n", cases);
}
