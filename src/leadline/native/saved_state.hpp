// A state as plain lists of numbers, which do not depend on how the compiler lays it out.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

namespace leadline {

// A visitor that appends what it is shown or, when restoring, overwrites it.
class SavedState {
 public:
  SavedState() = default;
  SavedState(std::vector<double> reals, std::vector<int64_t> wholes) : reals(reals), wholes(wholes), restoring_(true) {}

  std::vector<double> reals;
  std::vector<int64_t> wholes;

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (visit(fields), ...);
  }

 private:
  template <typename Field>
  void visit(Field& field) {
    if constexpr (std::is_array_v<Field>) {
      for (auto& item : field) visit(item);
    } else if constexpr (std::is_floating_point_v<Field>) {
      exchange(field, reals, next_real_);
    } else {
      exchange(field, wholes, next_whole_);
    }
  }

  template <typename Field, typename Stored>
  void exchange(Field& field, std::vector<Stored>& stored, size_t& next) {
    if (restoring_) {
      field = Field(stored.at(next++));
    } else {
      stored.push_back(Stored(field));
    }
  }

  bool restoring_ = false;
  size_t next_real_ = 0, next_whole_ = 0;
};

}  // namespace leadline
