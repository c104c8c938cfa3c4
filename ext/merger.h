// Turns one chunk into tokens: always the earliest merge first, and of its places the leftmost.
#pragma once

#include <string_view>
#include <vector>

#include "flat_map.h"
#include "keys.h"

namespace bpe {

class Merger {
 public:
  // Throws std::invalid_argument if a merge repeats, or uses a token that is made after it.
  explicit Merger(const std::vector<Merge>& merges);

  // Replaces the contents of `ids` with the tokens of a chunk.
  void merge(std::string_view chunk, std::vector<Id>& ids) const;

 private:
  static constexpr size_t kLongestScanned = 64;

  Id merged(Id left, Id right) const {
    const Id* id = tokens_.find({left, right});
    return id ? *id : kNone;
  }
  void merge_by_scanning(std::vector<Id>& ids) const;
  void merge_by_queue(std::vector<Id>& ids) const;

  FlatMap<PairKey, Id> tokens_;
};

}  // namespace bpe
