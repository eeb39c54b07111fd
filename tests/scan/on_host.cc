// Both passes of an emitted `Cell` for one sequence, as plain loops in the kernels' order.
// Arrays are [steps, planes, hidden], and each matrix is [gates, hidden, hidden].

constexpr int kMaxHidden = 256, kMaxPlanes = 32;
using Planes = float[kMaxPlanes][kMaxHidden];

struct Sequence {
  int steps, hidden;
  float *weights[4], *biases, *scalars, *constants, *state;  // backward, the state is its gradient
  float *from_input, *outputs, *sums, *old;                  // backward, two of these are too
  float *dsums, *dscalars, *dconstants;
};

void Exchange(const Sequence& at, Stage stage, bool is_backward, const Planes& in, Planes& out) {
  const int hidden = at.hidden;
  for (int n = 0; n < (is_backward ? stage.operands : stage.results); ++n) {
    for (int to = 0; to < hidden; ++to) {
      float& result = out[n][to] = stage.kind == Stage::kMax ? in[n][0] : 0;
      for (int from = 0; from < hidden; ++from) {
        if (stage.kind == Stage::kKeep) result = in[n][to];
        if (stage.kind == Stage::kSum) result += in[n][from];
        if (stage.kind == Stage::kMax) result = Max(result, in[n][from]);
        if (stage.kind != Stage::kProduct) continue;
        const float* w = at.weights[stage.index];
        if (!is_backward) result += w[(n * hidden + to) * hidden + from] * in[0][from];
        for (int gate = 0; is_backward && gate < stage.results; ++gate)
          result += w[(gate * hidden + from) * hidden + to] * in[gate][from];
      }
    }
  }
}

// Calls `visit(a unit's value, its place in memory)`.
template <typename Function>
void Transfer(int count, float* values, float* array, int t, int hidden, int u, Function visit) {
  for (int n = 0; n < count; ++n) visit(values[n], array[(t * count + n) * hidden + u]);
}
constexpr auto kLoad = [](float& value, float& place) { value = place; };
constexpr auto kStore = [](float& value, float& place) { place = value; };
constexpr auto kAdd = [](float& value, float& place) { place += value; };
constexpr int kAllSums = Cell::kSums + Cell::kTotals;

Cell::Point Given(const Sequence& at, int t, int u) {
  Cell::Point point = {};
  Transfer(Cell::kScalars, point.scalars, at.scalars, t, 1, 0, kLoad);
  Transfer(Cell::kConstants, point.constants, at.constants, 0, at.hidden, u, kLoad);
  return point;
}

extern "C" void forward(const Sequence& at) {
  const int hidden = at.hidden;
  Planes in, out;
  Cell::Point points[kMaxHidden];
  for (int t = 0; t < at.steps; ++t) {
    for (int u = 0; u < hidden; ++u) {
      Cell::Point& point = points[u] = Given(at, t, u);
      Transfer(Cell::kStates, point.old, at.state, 0, hidden, u, kLoad);
      Transfer(Cell::kInputGates, point.sums, at.from_input, t, hidden, u, kLoad);
      for (int n = 0; Cell::kStages && n < Cell::kSums; ++n)
        point.sums[n] += at.biases[n * hidden + u];
    }
    for (int s = 0; s < Cell::kStages; ++s) {
      const Stage stage = Cell::StageAt(s);
      for (int i = 0; i < stage.operands * hidden; ++i)
        in[i / hidden][i % hidden] =
            Cell::Step(points[i % hidden]).operands[stage.first_operand + i / hidden];
      Exchange(at, stage, false, in, out);
      for (int i = 0; i < stage.results * hidden; ++i)
        points[i % hidden].sums[Cell::SumOf(s, i / hidden)] += out[i / hidden][i % hidden];
    }
    for (int u = 0; u < hidden; ++u) {
      Cell::Stepped stepped = Cell::Step(points[u]);
      Transfer(Cell::kStates, stepped.state, at.state, 0, hidden, u, kStore);
      Transfer(Cell::kOutputs, stepped.outputs, at.outputs, t, hidden, u, kStore);
      Transfer(kAllSums, points[u].sums, at.sums, t, hidden, u, kStore);
      Transfer(Cell::kStates, points[u].old, at.old, t, hidden, u, kStore);
    }
  }
}

extern "C" void backward(const Sequence& at) {
  const int hidden = at.hidden;
  Planes in, out;
  Cell::Slopes slopes[kMaxHidden];
  Cell::Stepped dto[kMaxHidden];
  Cell::Held held[kMaxHidden];
  Cell::Point dat[kMaxHidden];
  for (int t = at.steps - 1; t >= 0; --t) {
    for (int u = 0; u < hidden; ++u) {
      Cell::Point point = Given(at, t, u);
      Transfer(kAllSums, point.sums, at.sums, t, hidden, u, kLoad);
      Transfer(Cell::kStates, point.old, at.old, t, hidden, u, kLoad);
      Cell::Linearize(point, slopes[u]);
      for (float& operand : dto[u].operands) operand = NAN;  // until it has arrived
      Transfer(Cell::kStates, dto[u].state, at.state, 0, hidden, u, kLoad);
      Transfer(Cell::kOutputs, dto[u].outputs, at.outputs, t, hidden, u, kLoad);
      dat[u] = Cell::Transpose(slopes[u], dto[u], held[u]);
    }
    for (int s = Cell::kStages - 1; s >= 0; --s) {
      const Stage stage = Cell::StageAt(s);
      for (int i = 0; i < stage.results * hidden; ++i)
        in[i / hidden][i % hidden] = dat[i % hidden].sums[Cell::SumOf(s, i / hidden)];
      Exchange(at, stage, true, in, out);
      for (int u = 0; u < hidden; ++u) {
        for (int n = 0; stage.kind != Stage::kMax && n < stage.operands; ++n)
          dto[u].operands[stage.first_operand + n] = out[n][u];
        if (s > 0) dat[u] = Cell::Transpose(slopes[u], dto[u], held[u]);
      }
    }
    for (int u = 0; u < hidden; ++u) {
      Cell::Point early = dat[u];
      Cell::TransposeFirst(held[u], dto[u], dat[u]);
      Cell::Point& saved = Cell::kFinishesLate ? dat[u] : early;
      Transfer(Cell::kStates, dat[u].old, at.state, 0, hidden, u, kStore);
      Transfer(Cell::kSums, saved.sums, at.dsums, t, hidden, u, kStore);
      Transfer(Cell::kScalars, saved.scalars, at.dscalars, t, hidden, u, kStore);
      Transfer(Cell::kConstants, saved.constants, at.dconstants, 0, hidden, u, kAdd);
    }
  }
}
