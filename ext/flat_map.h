// A hash table with linear probing and no removal, so that a hit usually reads one cache line.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace bpe {

// Slots are picked by the high bits of Key::hash(). Adding a key moves the values.
template <class Key, class Value>
class FlatMap {
 public:
  size_t size() const { return size_; }

  const Value* find(const Key& key) const {
    const Slot& slot = slots_[probe(key)];
    return slot.key == key ? &slot.value : nullptr;
  }

  Value& operator[](const Key& key) {
    Slot& slot = slots_[probe(key)];
    return slot.key == key ? slot.value : add(key);
  }

  template <class Visit>
  void for_each(Visit&& visit) const {
    for (const Slot& slot : slots_)
      if (!(slot.key == Key())) visit(slot.key, slot.value);
  }

 private:
  static constexpr int kFirstBits = 8;

  // A slot of 32 bytes never straddles two cache lines.
  struct alignas(sizeof(Key) + sizeof(Value) == 32 ? 32 : alignof(Key)) Slot {
    Key key;
    Value value{};
  };

  size_t probe(const Key& key) const {
    size_t at = key.hash() >> shift_;
    while (__builtin_expect(!(slots_[at].key == key), 0) && !(slots_[at].key == Key()))
      at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  [[gnu::noinline]] Value& add(Key key) {
    if (2 * (size_ + 1) > slots_.size()) grow();
    ++size_;
    Slot& slot = slots_[probe(key)];
    slot.key = key;
    return slot.value;
  }

  void grow() {
    std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
    --shift_;
    for (Slot& slot : old)
      if (!(slot.key == Key())) slots_[probe(slot.key)] = std::move(slot);
  }

  std::vector<Slot> slots_ = std::vector<Slot>(size_t(1) << kFirstBits);
  int shift_ = 64 - kFirstBits;
  size_t size_ = 0;
};

}  // namespace bpe
