#include "merger.h"

#include <algorithm>
#include <queue>
#include <stdexcept>

namespace bpe {

Merger::Merger(const std::vector<Merge>& merges) {
  Id id = kBytes;
  for (const auto& [left, right] : merges) {
    if (left >= id || right >= id) throw std::invalid_argument("a merge uses a later token");
    if (tokens_.find({left, right})) throw std::invalid_argument("a merge is listed twice");
    tokens_[{left, right}] = id++;
  }
}

void Merger::merge(std::string_view chunk, std::vector<Id>& ids) const {
  if (chunk.size() >= kNone) throw std::length_error("a chunk is longer than 4 GiB");
  const auto* bytes = reinterpret_cast<const uint8_t*>(chunk.data());
  ids.assign(bytes, bytes + chunk.size());
  if (ids.size() < 2) return;
  ids.size() <= kLongestScanned ? merge_by_scanning(ids) : merge_by_queue(ids);
}

// Quadratic, and the fastest way for a word.
void Merger::merge_by_scanning(std::vector<Id>& ids) const {
  Id results[kLongestScanned];  // results[i] is what ids[i] and ids[i + 1] would become
  size_t pairs = ids.size() - 1;
  for (size_t i = 0; i < pairs; ++i) results[i] = merged(ids[i], ids[i + 1]);
  while (pairs > 0) {
    const size_t at = std::min_element(results, results + pairs) - results;
    if (results[at] == kNone) break;
    ids[at] = results[at];
    ids.erase(ids.begin() + at + 1);
    std::copy(results + at + 1, results + pairs, results + at);
    --pairs;
    if (at > 0) results[at - 1] = merged(ids[at - 1], ids[at]);
    if (at < pairs) results[at] = merged(ids[at], ids[at + 1]);
  }
}

// O(n log n): the tokens form a linked list, and a queue holds every merge that was once possible.
void Merger::merge_by_queue(std::vector<Id>& ids) const {
  const uint32_t size = uint32_t(ids.size());
  std::vector<uint32_t> previous(size), next(size);
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue;  // (result, place)
  const auto result_at = [&](uint32_t at) {
    const bool is_pair = at != kNone && ids[at] != kNone && next[at] != size;
    return is_pair ? merged(ids[at], ids[next[at]]) : kNone;
  };
  const auto offer = [&](uint32_t at) {
    if (const Id result = result_at(at); result != kNone) queue.push(uint64_t(result) << 32 | at);
  };

  for (uint32_t at = 0; at < size; ++at) {
    previous[at] = at - 1;  // kNone for the first
    next[at] = at + 1;
    offer(at);
  }
  while (!queue.empty()) {
    const Id result = Id(queue.top() >> 32);
    const uint32_t at = uint32_t(queue.top());
    queue.pop();
    if (result_at(at) != result) continue;  // one of the two has been merged since
    ids[at] = result;
    ids[next[at]] = kNone;
    next[at] = next[next[at]];
    if (next[at] != size) previous[next[at]] = at;
    offer(previous[at]);
    offer(at);
  }
  ids.erase(std::remove(ids.begin(), ids.end(), kNone), ids.end());
}

}  // namespace bpe
