// The states that a cell thread carries through a pass, or backward their gradients.
#pragma once

#include "sequence.cuh"

class States {
 public:
  States(const Arguments& arguments, const Place& at) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (!at.IsReal(group)) continue;
#pragma unroll
      for (int i = 0; i < Cell::kStates * kUnits; ++i) {
        const int n = i / kUnits, u = i % kUnits;
        states_[group][u][n] = at.InStates(arguments.first_states[n], group)[u];
      }
    }
  }

  // A state for each of the thread's units.
  Cell::State* operator[](int group) { return states_[group]; }
  const Cell::State* operator[](int group) const { return states_[group]; }

  void WriteOut(const Arguments& arguments, const Place& at) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (!at.IsReal(group)) continue;
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n) {
        Store<kUnits>(at.InStates(arguments.last_states[n], group),
                      [&](int u) { return states_[group][u][n]; });
      }
    }
  }

 private:
  Cell::State states_[kGroups][kUnits] = {};
};

// The states that each step started from, as training keeps them.
class OldStates {
 public:
  OldStates(const Arguments& arguments, const Place& at) {
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n) states_[n] = {arguments.old_states[n], at};
  }

  const Sequence<>& operator[](int n) const { return states_[n]; }

  void Advance() {
#pragma unroll
    for (Sequence<>& state : states_) state.Advance();
  }

 private:
  Sequence<> states_[Cell::kStates];
};
