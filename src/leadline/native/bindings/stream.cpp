// Bindings for live forecasts. A `Stream` takes a raw book and gives every horizon's probability in one call. A `Feed`
// stops at the model's inputs: it replays many updates, or steps beside other instruments' feeds.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "arrays.hpp"
#include "data/feed.hpp"
#include "nn/stages.hpp"

using namespace leadline;

namespace {

// A row holds a book as [4, 10] and then its three trade totals, or a bar.
constexpr size_t kBookRow = 4 * kLevels + 3, kBarRow = 5;

void init_feed(Feed* self, int width, double tick, double lot, int64_t gap_ns, int depth, double trade_rate, bool dated,
               bool has_sizes, bool widens_locked) {
  if (width != kBarFeatures && width != kBookFeatures && width != kBookFeatures + kLevelFeatures) {
    throw std::invalid_argument("no set of inputs has that width");
  }
  new (self) Feed(width, tick, lot, gap_ns, {depth, trade_rate, dated}, has_sizes, widens_locked);
}

void require_rows(const Feed& feed, size_t count, const In<double, 2>& rows, const Out<float, 2>& inputs) {
  require_shape("rows", rows, {count, feed.takes_bars() ? kBarRow : kBookRow});
  require_shape("inputs", inputs, {count, size_t(feed.width())});
}

uint8_t step_row(Feed& feed, int64_t ts, const double* row, float* inputs) {
  if (feed.takes_bars()) {
    feed.step(ts, {row[0], row[1], row[2], row[3], row[4]});
  } else {
    LevelsOf<double> book;
    std::memcpy(&book, row, sizeof book);
    feed.step(ts, book, {row[kBookRow - 3], row[kBookRow - 2], row[kBookRow - 1]});
  }
  std::copy_n(feed.inputs(), feed.width(), inputs);
  return uint8_t(feed.status());
}

void replay(Feed& feed, In<int64_t, 1> ts, In<double, 2> rows, Out<float, 2> inputs, Out<uint8_t, 1> status) {
  require_rows(feed, ts.size(), rows, inputs);
  require_length(ts.size(), status);
  nb::gil_scoped_release release;
  const SanityCheck check = feed.check;  // it is meant for the live updates that follow
  for (size_t i = 0; i < ts.size(); ++i) status(i) = step_row(feed, ts(i), &rows(i, 0), &inputs(i, 0));
  feed.check = check;
}

void step_feeds(const std::vector<Feed*>& feeds, In<int64_t, 1> ts, In<double, 2> rows, In<bool, 1> active,
                Out<float, 2> inputs, Out<uint8_t, 1> status, Out<uint8_t, 1> warnings) {
  require_length(feeds.size(), ts, active, status, warnings);
  for (const Feed* feed : feeds) {
    if (!feed) throw std::invalid_argument("a feed is None");
    require_rows(*feed, feeds.size(), rows, inputs);
  }
  nb::gil_scoped_release release;
  for (size_t i = 0; i < feeds.size(); ++i) {
    status(i) = active(i) ? step_row(*feeds[i], ts(i), &rows(i, 0), &inputs(i, 0)) : uint8_t(kWaiting);
    warnings(i) = feeds[i]->check.warnings;
  }
}

[[noreturn]] void raise_error(const std::string& message) {
  PyErr_SetString(nb::module_::import_("leadline").attr("LeadlineError").ptr(), message.c_str());
  throw nb::python_error();
}

[[noreturn]] void reject(const char* name, const char* expected, nb::handle value) {
  PyErr_Clear();
  raise_error(std::string("`") + name + "` must be " + expected + ", not " + nb::repr(value).c_str() + ".");
}

// A stream reads its arguments straight from NumPy's structures. nanobind's arrays and the buffer protocol both
// allocate for each array, and together cost a microsecond a call.
int64_t read_time(nb::handle ts) {
  if (PyArray_IsScalar(ts.ptr(), Long)) return PyArrayScalar_VAL(ts.ptr(), Long);
  const int64_t value = PyLong_AsLongLong(ts.ptr());
  if (value == -1 && PyErr_Occurred()) reject("ts", "a whole number of nanoseconds since 1970", ts);
  return value;
}

double read_number(const char* name, nb::handle number) {
  if (PyArray_IsScalar(number.ptr(), Long)) return PyArrayScalar_VAL(number.ptr(), Long);
  const double value = PyLong_Check(number.ptr()) ? PyLong_AsDouble(number.ptr()) : PyFloat_AsDouble(number.ptr());
  if (value == -1 && PyErr_Occurred()) reject(name, "a number", number);
  return value;
}

// Returns null unless the value is a NumPy vector in this machine's byte order.
PyArrayObject* as_vector(nb::handle value) {
  auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
  return PyArray_Check(value.ptr()) && PyArray_NDIM(array) == 1 && PyArray_ISNOTSWAPPED(array) ? array : nullptr;
}

template <typename Number>
int64_t copy_levels(PyArrayObject* array, double* out) {
  for (int64_t i = 0; i < std::min<int64_t>(PyArray_DIM(array, 0), kLevels); ++i) {
    Number value;
    std::memcpy(&value, PyArray_GETPTR1(array, i), sizeof value);
    out[i] = value;
  }
  return PyArray_DIM(array, 0);
}

// Copies up to ten levels, and returns how many there are.
int64_t read_levels(const char* name, nb::handle values, double* out) {
  if (PyArrayObject* array = as_vector(values)) {
    const int type = PyArray_TYPE(array);
    if (type == NPY_DOUBLE) return copy_levels<double>(array, out);
    if (type == NPY_FLOAT) return copy_levels<float>(array, out);
    if (type == NPY_LONG) return copy_levels<long>(array, out);
    if (type == NPY_INT) return copy_levels<int>(array, out);
    if (type == NPY_UINT) return copy_levels<unsigned>(array, out);
  }
  const nb::object converted = nb::steal(PyArray_FROMANY(values.ptr(), NPY_DOUBLE, 1, 1, NPY_ARRAY_FORCECAST));
  if (!converted || !as_vector(converted)) reject(name, "a vector of numbers, best level first", values);
  return copy_levels<double>(as_vector(converted), out);
}

void read_side(const char* price_name, nb::handle prices, const char* size_name, nb::handle sizes,
               SideOf<double>& side) {
  if (read_levels(price_name, prices, side.price) != read_levels(size_name, sizes, side.size)) {
    raise_error(std::string("`") + price_name + "` and `" + size_name + "` differ in length.");
  }
}

// Returns the array for the result: `out` itself, or a new one.
nb::object result_vector(nb::handle out, npy_intp length) {
  if (out.is_none()) {
    if (PyObject* array = PyArray_SimpleNew(1, &length, NPY_FLOAT)) return nb::steal(array);
    throw nb::python_error();
  }
  PyArrayObject* array = as_vector(out);
  const bool is_real = array && (PyArray_TYPE(array) == NPY_FLOAT || PyArray_TYPE(array) == NPY_DOUBLE);
  if (!is_real || PyArray_DIM(array, 0) != length || !PyArray_ISWRITEABLE(array)) {
    reject("out", "a writable float32 or float64 NumPy vector with an element for each horizon", out);
  }
  return nb::borrow(out);
}

// Writes every `stride`th of `values` into what `result_vector` gave.
void write_vector(nb::handle result, const float* values, int stride) {
  PyArrayObject* array = as_vector(result);
  for (npy_intp i = 0; i < PyArray_DIM(array, 0); ++i, values += stride) {
    const double wide = *values;
    const void* source = PyArray_TYPE(array) == NPY_FLOAT ? static_cast<const void*>(values) : &wide;
    std::memcpy(PyArray_GETPTR1(array, i), source, PyArray_ITEMSIZE(array));
  }
}

// A state as plain lists of numbers, which do not depend on the compiler's layout. As a visitor, it appends each
// field to the lists or, when restoring, overwrites the field from them.
struct SavedState {
  std::vector<double> floats;
  std::vector<int64_t> ints;
  bool restoring = false;
  size_t next_float = 0, next_int = 0;

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (visit(fields), ...);
  }

  template <typename Field>
  void visit(Field& field) {
    if constexpr (std::is_array_v<Field>) {
      for (auto& item : field) visit(item);
    } else if constexpr (std::is_floating_point_v<Field>) {
      exchange(field, floats, next_float);
    } else {
      exchange(field, ints, next_int);
    }
  }

  template <typename Field, typename Stored>
  void exchange(Field& field, std::vector<Stored>& stored, size_t& next) {
    if (!restoring) return stored.push_back(Stored(field));
    field = Field(stored.at(next++));
  }
};

// A user's own features, which become inputs as in `WithExtra` of features/extra.py.
class ExtraInputs {
 public:
  ExtraInputs(std::vector<std::string> names, int64_t first, std::vector<int64_t> sources, std::vector<double> centres,
              std::vector<double> inverse_scales, double limit)
      : first_(first), sources_(sources), centres_(centres), inverse_scales_(inverse_scales), limit_(limit) {
    values_.resize(names.size());
    require_fit(first >= 0 && centres.size() == sources.size() && inverse_scales.size() == sources.size());
    for (const int64_t source : sources) require_fit(size_t(source) < names.size());
    expected_ = names.empty() ? "None, since the run learned from no extra features" : "a number or NaN for each of";
    for (const std::string& name : names) expected_ += (&name == &names[0] ? " " : ", ") + name;
  }

  int64_t first() const { return first_; }
  int64_t width() const { return sources_.size(); }

  void read(nb::handle features) {
    if (features.is_none() && values_.empty()) return;
    const nb::object converted = nb::steal(PyArray_FROMANY(features.ptr(), NPY_DOUBLE, 1, 1, NPY_ARRAY_FORCECAST));
    PyArrayObject* array = converted ? as_vector(converted) : nullptr;
    if (!array || size_t(PyArray_DIM(array, 0)) != values_.size()) reject("features", expected_.c_str(), features);
    for (size_t i = 0; i < values_.size(); ++i) {
      std::memcpy(&values_[i], PyArray_GETPTR1(array, i), sizeof(double));
      if (std::isinf(values_[i])) reject("features", expected_.c_str(), features);
    }
  }

  const float* merged(const Feed& feed) {
    if (sources_.empty()) return feed.inputs();
    inputs_.resize(feed.width() + width());
    float* out = std::copy_n(feed.inputs(), first_, inputs_.data());
    for (int64_t i = 0; i < width(); ++i) {
      const double scaled = (values_[sources_[i]] - centres_[i]) * inverse_scales_[i];
      *out++ = std::isnan(scaled) ? 0 : std::clamp(scaled, -limit_, limit_);
    }
    std::copy(feed.inputs() + first_, feed.inputs() + feed.width(), out);
    return inputs_.data();
  }

 private:
  int64_t first_;
  std::vector<int64_t> sources_;
  std::vector<double> centres_, inverse_scales_, values_;
  double limit_;
  std::string expected_;
  Floats inputs_;
};

class Stream {
 public:
  // `python_logits(inputs, reset)` gives the residual logits of the networks that have no chain. It may be None.
  Stream(const Feed& feed, const ExtraInputs& extra, std::vector<Chain> chains, nb::object python_logits,
         nb::object warn)
      : feed(feed), extra_(extra), chains_(chains), python_logits_(python_logits), warn_(warn) {
    require_fit(extra.first() <= feed.width());
    probabilities_.resize(chains.at(0).outputs());
    nans_.resize(probabilities_.size(), NAN);
    for (const Chain& chain : chains) {
      if (chain.inputs() != width() || chain.outputs() != 2 * horizons()) {
        throw std::invalid_argument("a chain does not fit the feed or the other chains");
      }
    }
  }

  nb::object step(nb::handle ts, nb::handle bid_px, nb::handle bid_sz, nb::handle ask_px, nb::handle ask_sz,
                  nb::handle buy_volume, nb::handle sell_volume, nb::handle trade_count, nb::handle out,
                  nb::handle features) {
    if (feed.takes_bars()) raise_error("This model learned from bars. Call step_bar.");
    LevelsOf<double> book = {};
    read_side("bid_px", bid_px, "bid_sz", bid_sz, book.bid);
    read_side("ask_px", ask_px, "ask_sz", ask_sz, book.ask);
    const TradeTotals traded = {read_number("buy_volume", buy_volume), read_number("sell_volume", sell_volume),
                                read_number("trade_count", trade_count)};
    const nb::object result = result_vector(out, horizons());
    extra_.read(features);
    return finish(feed.step(read_time(ts), book, traded), result);
  }

  nb::object step_bar(nb::handle ts, nb::handle open, nb::handle high, nb::handle low, nb::handle close,
                      nb::handle volume, nb::handle out, nb::handle features) {
    if (!feed.takes_bars()) raise_error("This model learned from books. Call step.");
    const BarOf<double> bar = {read_number("open", open), read_number("high", high), read_number("low", low),
                               read_number("close", close), read_number("volume", volume)};
    const nb::object result = result_vector(out, horizons());
    extra_.read(features);
    return finish(feed.step(read_time(ts), bar), result);
  }

  nb::object p_move() const {
    const nb::object result = result_vector(nb::none(), horizons());
    write_vector(result, last_result() + 1, 2);
    return result;
  }

  // Runs events that the feed has already turned into inputs. Each row of `logits` holds what `python_logits` gave for
  // its event, and is overwritten with the probabilities.
  void catch_up(In<float, 2> inputs, In<bool, 1> reset, Out<float, 2> logits) {
    require_shape("inputs", inputs, {reset.size(), size_t(width())});
    require_shape("logits", logits, {reset.size(), probabilities_.size()});
    nb::gil_scoped_release release;
    for (size_t i = 0; i < reset.size(); ++i) {
      std::copy_n(&logits(i, 0), probabilities_.size(), probabilities_.data());
      forecast(&inputs(i, 0), reset(i));
      std::copy_n(probabilities_.data(), probabilities_.size(), &logits(i, 0));
    }
  }

  std::pair<std::vector<double>, std::vector<int64_t>> export_state() {
    SavedState state;
    visit(state);
    return {state.floats, state.ints};
  }

  void import_state(std::vector<double> floats, std::vector<int64_t> ints) {
    const auto current = export_state();
    if (floats.size() != current.first.size() || ints.size() != current.second.size()) {
      throw std::invalid_argument("the state has another size");
    }
    SavedState state = {floats, ints, /*restoring=*/true};
    visit(state);
  }

  Feed feed;

 private:
  int64_t width() const { return feed.width() + extra_.width(); }
  int64_t horizons() const { return probabilities_.size() / 2; }

  const float* last_result() const {
    return is_event(feed.status()) || feed.status() == kUnchanged ? probabilities_.data() : nans_.data();
  }

  nb::object finish(Status status, const nb::object& result) {
    if (is_event(status)) {
      const float* inputs = extra_.merged(feed);
      try {
        start_logits(inputs, status == kFirst);
      } catch (...) {
        feed.reset();  // an interrupt left the feed an event ahead of the networks
        throw;
      }
      forecast(inputs, status == kFirst);
      if (std::any_of(probabilities_.begin(), probabilities_.end(), [](float p) { return std::isnan(p); })) {
        feed.reset();
        raise_error("The model's forecast is not finite, so its weights are damaged. Load the run again.");
      }
    }
    write_vector(result, last_result(), 2);
    if (const int unreported = feed.check.warnings & ~warned_) {
      warned_ |= unreported;
      warn_(unreported);
    }
    return result;
  }

  void start_logits(const float* values, bool reset) {
    std::fill(probabilities_.begin(), probabilities_.end(), 0.f);
    if (python_logits_.is_none()) return;
    const nb::object inputs = result_vector(nb::none(), width());
    write_vector(inputs, values, 1);
    const auto logits = nb::cast<In<float, 1>>(python_logits_(inputs, reset));
    require_length(probabilities_.size(), logits);
    std::copy_n(logits.data(), probabilities_.size(), probabilities_.data());
  }

  // Adds the chains' logits to those that `probabilities_` holds, and turns them into probabilities.
  void forecast(const float* inputs, bool reset) {
    for (Chain& chain : chains_) chain.add_logits(inputs, reset, probabilities_.data());
    for (float& value : probabilities_) value = sigmoid(value);
  }

  void visit(SavedState& state) {
    feed.visit(state);
    for (float& value : probabilities_) state(value);
    for (Chain& chain : chains_) {
      for (const auto& stage : chain.stages) {
        for (float& value : stage->state) state(value);
      }
    }
  }

  ExtraInputs extra_;
  std::vector<Chain> chains_;
  nb::object python_logits_, warn_;
  Floats probabilities_, nans_;  // [horizons, 2]
  int warned_ = 0;               // SanityCheck::Warning bits
};

// For help(). The manual reads the same text from _core.pyi, and a test holds the two together.
constexpr char kStepDoc[] = R"(Takes one update of the book, and returns the forecast.

Args:
    ts: When the update was received, in UTC nanoseconds.
    bid_px: The bid prices, best first. Levels after the tenth are ignored.
    bid_sz: The size at each bid. An absent level has size 0.
    ask_px: The ask prices, best first.
    ask_sz: The size at each ask.
    buy_volume: What aggressive buyers took since the previous call.
    sell_volume: What aggressive sellers took since the previous call.
    trade_count: How many trades printed since the previous call.
    out: A float32 or float64 vector of [horizons] to write into, so that the call allocates nothing.
    features: The latest value of each of `extra_features`, in that order, with NaN where none is known.

Returns:
    `p_up` for each horizon, shortest first. A book that cannot be used gives NaN, and `status` says why.

Examples:
    >>> p_up = model.stream().step(ts, bid_px, bid_sz, ask_px, ask_sz, buy_volume=3, trade_count=1))";
constexpr char kStepBarDoc[] = R"(Takes one finished bar, and returns the forecast.

Args:
    ts: When the bar closed, in UTC nanoseconds.
    open: Its first price.
    high: Its highest price.
    low: Its lowest price.
    close: Its last price.
    volume: The quantity traded in it.
    out: A float32 or float64 vector of [horizons] to write into.
    features: The latest value of each of `extra_features`, in that order, with NaN where none is known.

Returns:
    `p_up` for each horizon, as from `step`.

Examples:
    >>> p_up = leadline.load("runs/bars").stream().step_bar(ts, 4800.0, 4801.5, 4799.75, 4801.0, 1200))";

}  // namespace

void bind_stream(nb::module_& module) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::class_<Feed>(module, "Feed")
      .def("__init__", &init_feed, "width"_a, "tick"_a, "lot"_a, "gap_ns"_a, "depth"_a, "trade_rate"_a, "dated"_a,
           "has_sizes"_a = true, "widens_locked"_a = false)
      .def_prop_ro("width", &Feed::width)
      .def_prop_ro("status", [](const Feed& feed) { return int(feed.status()); })
      .def("reset", &Feed::reset)
      .def("replay", &replay, "ts"_a, "rows"_a, "inputs"_a.noconvert(), "status"_a.noconvert());
  module.def("step_feeds", &step_feeds, "feeds"_a, "ts"_a, "rows"_a, "active"_a, "inputs"_a.noconvert(),
             "status"_a.noconvert(), "warnings"_a.noconvert());
  nb::class_<ExtraInputs>(module, "ExtraInputs")
      .def(nb::init<std::vector<std::string>, int64_t, std::vector<int64_t>, std::vector<double>, std::vector<double>,
                    double>());
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<const Feed&, const ExtraInputs&, std::vector<Chain>, nb::object, nb::object>(), "feed"_a, "extra"_a,
           "chains"_a, "python_logits"_a.none(), "warn"_a)
      .def("step", &Stream::step, "ts"_a.none(), "bid_px"_a.none(), "bid_sz"_a.none(), "ask_px"_a.none(),
           "ask_sz"_a.none(), "buy_volume"_a.none() = 0, "sell_volume"_a.none() = 0, "trade_count"_a.none() = 0,
           "out"_a = nb::none(), "features"_a = nb::none(), kStepDoc)
      .def("step_bar", &Stream::step_bar, "ts"_a.none(), "open"_a.none(), "high"_a.none(), "low"_a.none(),
           "close"_a.none(), "volume"_a.none() = 0, "out"_a = nb::none(), "features"_a = nb::none(), kStepBarDoc)
      .def_prop_ro("p_move", &Stream::p_move,
                   "The probability that the mid moves, at each horizon, from the last call. It is a new array.")
      .def_ro("_feed", &Stream::feed)
      .def("_catch_up", &Stream::catch_up, "inputs"_a, "reset"_a, "logits"_a.noconvert())
      .def("_export_state", &Stream::export_state)
      .def("_import_state", &Stream::import_state);
}
