// The simulator's structures as NumPy types. Saved paper accounts hold their fields: see trading/paper_state.py.
#pragma once

#include <cstddef>
#include <type_traits>

#include "arrays.hpp"
#include "sim/environment.hpp"

namespace leadline::sim {

template <typename Struct>
nb::list fields_of();

template <typename Field>
nb::object numpy_type() {
  if constexpr (std::is_array_v<Field>) {
    return nb::make_tuple(numpy_type<std::remove_extent_t<Field>>(), std::extent_v<Field>);
  } else if constexpr (std::is_class_v<Field>) {
    return fields_of<Field>();
  } else {
    static_assert(sizeof(Field) == 8);
    return nb::str(std::is_floating_point_v<Field> ? "f8" : "i8");
  }
}

// A field that is missing from a list, or out of place, fails at import.
class FieldList {
 public:
  template <typename Field>
  void add(const char* name, size_t offset) {
    checked(offset).append(nb::make_tuple(name, numpy_type<Field>()));
    size_ += sizeof(Field);
  }

  nb::list checked(size_t size) const {
    if (size != size_) throw std::logic_error("sim_layout.hpp does not match its structures");
    return fields_;
  }

 private:
  nb::list fields_;
  size_t size_ = 0;
};

#define F(name) list.add<decltype(Self::name)>(#name, offsetof(Self, name))
#define LEADLINE_FIELDS(Struct, ...)    \
  template <>                           \
  inline nb::list fields_of<Struct>() { \
    using Self = Struct;                \
    FieldList list;                     \
    __VA_ARGS__;                        \
    return list.checked(sizeof(Self));  \
  }

LEADLINE_FIELDS(AccountParams, F(latency_ns), F(response_ns), F(probabilistic), F(order_level), F(inverse),
                F(queue_half_powers), F(fee_per_lot), F(fee_rate), F(half_spread), F(slippage), F(volume_share),
                F(strategy), F(signal_column), F(size), F(seed), F(lookback), F(sample_ns), F(decide_every),
                F(threshold), F(exit_threshold), F(pull), F(skew), F(inventory_skew), F(inverse_size), F(band),
                F(levels), F(level_spacing), F(requote), F(quote_half_spread), F(equity), F(margin), F(breaker),
                F(trailing_stop), F(position_limit), F(kelly), F(atr_ns), F(hold_ns), F(flat_at_end))
LEADLINE_FIELDS(ExecutionReport, F(ts), F(lots), F(value), F(paid))
LEADLINE_FIELDS(Order, F(id), F(side), F(type), F(price), F(reason), F(status), F(leaves_qty), F(local_leaves_qty),
                F(arrival_ts), F(cancel_ts), F(end_known_ts), F(queue_ahead), F(displayed), F(traded), F(first_report),
                F(later_report))
LEADLINE_FIELDS(ConsumedLiquidity, F(side), F(price), F(displayed), F(lots), F(beyond_depth))
LEADLINE_FIELDS(ExchangeState, F(position), F(cash), F(fills), F(lots), F(value), F(sum_bound), F(funding),
                F(coin_cash), F(coin_value))
LEADLINE_FIELDS(Counts, F(orders), F(ordered_lots), F(rejected), F(outside_segments), F(waited_for_book), F(blocked),
                F(lots_beyond_book), F(cut_by_volume), F(cut_by_limit), F(cut_by_kelly), F(cut_by_margin))
LEADLINE_FIELDS(LocalState, F(position), F(cash), F(entered_ts), F(best_mid), F(has_stop), F(stop), F(paid),
                F(profit_at_entry), F(wins), F(losses), F(won), F(lost), F(kelly))
LEADLINE_FIELDS(RiskState, F(peak_profit), F(stopped_ts), F(exiting), F(blocked_side))
LEADLINE_FIELDS(AverageTrueRange, F(mean), F(periods), F(until_ts), F(high), F(low))
LEADLINE_FIELDS(StrategyState, F(target), F(events), F(first_mid), F(deviation), F(mean_deviation), F(volume),
                F(turnover))
LEADLINE_FIELDS(LastQuotes, F(up_to_date), F(bid), F(ask), F(cap))
LEADLINE_FIELDS(ActionState, F(live), F(target), F(style), F(urgency), F(cross_at_event))
LEADLINE_FIELDS(ReturnStats, F(until_ts), F(last_profit), F(count), F(sum), F(squares), F(sharpe))
LEADLINE_FIELDS(Account, F(in_segment), F(overflowed), F(last_ts), F(last_mid), F(working), F(next_message_ts),
                F(next_report_ts), F(next_table_row), F(consumed_levels), F(exchange), F(counts), F(local), F(risk),
                F(atr), F(strategy_state), F(quotes), F(intent), F(returns), F(parked_bids), F(parked_asks))
LEADLINE_FIELDS(TableOrder, F(ts), F(side), F(lots), F(type), F(price), F(cancel_ts))
LEADLINE_FIELDS(JournalRow, F(ts), F(kind), F(order), F(side), F(lots), F(price), F(subtype), F(reason), F(mid),
                F(event), F(funding), F(queue_ahead), F(slot))
LEADLINE_FIELDS(Performance, F(round_trips), F(max_position), F(samples), F(sample_end_ts), F(is_marked), F(mid),
                F(profit), F(peak), F(max_drawdown), F(sampled_profit), F(squares))
LEADLINE_FIELDS(UserLayout, F(slots), F(horizons), F(features), F(param_words), F(state_words), F(reads_queue),
                F(reads_sizes), F(inputs), F(row_width), F(tick_nanos), F(lot_nanos), F(tick_size), F(lot_size),
                F(ticks_per_unit), F(lots_per_unit), F(cash_unit), F(max_ticks))
LEADLINE_FIELDS(OrderSlot, F(open), F(cancelling), F(side), F(price), F(leaves_qty), F(filled_qty), F(queue_ahead),
                F(type), F(price_ticks), F(lots), F(filled_lots), F(order), F(unsent))
LEADLINE_FIELDS(TakerOrder, F(type), F(side), F(price_ticks), F(lots))
LEADLINE_FIELDS(UserAccount, F(position), F(entry_price), F(pending_qty), F(entry_worth), F(pending_lots),
                F(slots_used), F(has_requests), F(has_unsent), F(takers), F(failed), F(failed_event), F(delayed),
                F(dropped))
LEADLINE_FIELDS(Print, F(event), F(lead_ns), F(side), F(price_nanos), F(size), F(match_start), F(match_stop),
                F(funding_rate))
LEADLINE_FIELDS(SimBatch, F(ts), F(values), F(prints), F(matched), F(moves), F(targets), F(outage_ts), F(changes),
                F(order_table), F(params), F(accounts), F(orders), F(consumed), F(journal), F(journal_counts),
                F(performance), F(layout), F(user_rows), F(user_params), F(user_accounts), F(user_slots),
                F(user_states), F(compiled_address), F(python_address), F(python_from), F(interrupted), F(overlap),
                F(rows), F(print_count), F(columns), F(table_rows), F(count), F(members), F(slots), F(parked_slots),
                F(journal_capacity), F(records_orders), F(first_event), F(tick_nanos), F(sample_ns), F(next_segment_ts),
                F(end_is_foreseen))
LEADLINE_FIELDS(EnvState, F(row), F(start), F(stop), F(script), F(mirrored), F(episodes), F(decisions), F(held), F(cap),
                F(finished), F(profit), F(peak), F(value_at_risk), F(unit))
LEADLINE_FIELDS(EnvConfig, F(width), F(episode), F(restarts), F(seed), F(mirrors), F(quotes), F(drawdown), F(inventory),
                F(tail))
LEADLINE_FIELDS(EnvBatch, F(print_start), F(segment_start), F(features), F(signs), F(volatility), F(config), F(states),
                F(actions), F(observation), F(last_observation), F(outcome), F(scripted))

#undef F
#undef LEADLINE_FIELDS

template <typename... Structs>
nb::tuple types_of() {
  return nb::make_tuple(fields_of<Structs>()...);
}

}  // namespace leadline::sim
