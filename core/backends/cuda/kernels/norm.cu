// RMS norms. A group of threads holds one head of one token in registers, and a block holds one or more groups.
#include <bit>

#include "core/backends/cuda/kernels/shared_ops.hpp"

namespace mbridge::cuda {
namespace {

constexpr int most_members = 512;

// Block row y serves head y of the weight. Its items are the heads of all tokens that use that head.
struct Layout {
  int members, groups;
  uint32_t heads_per_weight;
  int64_t items;

  Layout(const ops::RmsNorm& op, int packs_per_thread)
      : heads_per_weight(op.x.heads / op.weight.heads), items(op.x.rows * heads_per_weight) {
    const auto needed = static_cast<int>(ceil_div(op.x.width, pack_size * packs_per_thread));
    members = needed > warp_size ? round_up(needed, warp_size) : std::bit_ceil<unsigned>(needed);
    groups = std::max(1, 256 / members);
  }

  Grid grid(const ops::RmsNorm& op, int64_t most_blocks = INT32_MAX) const {
    return {{std::min(ceil_div(items, groups), most_blocks), op.weight.heads}, members * groups};
  }

  MBRIDGE_DEVICE int group() const { return thread_index() / members; }
  MBRIDGE_DEVICE int column(int pack) const { return (pack * members + thread_index() % members) * pack_size; }
  MBRIDGE_DEVICE Place place(int64_t item, int pack) const {
    const auto index = static_cast<uint32_t>(item);
    return {index / heads_per_weight, index % heads_per_weight + block_index().y, column(pack)};
  }
};

template <class Access, int Packs>
struct NormKernel {
  static constexpr int max_threads = most_members;
  using Shared = Vector<float, max_threads / warp_size>;
  ops::RmsNorm op;
  Layout layout;

  MBRIDGE_DEVICE Pack<> input(Place at) const {
    Pack<> u = load<Access>(op.x, at);
    if (op.gate) {
      const Pack<> gate = load<Access>(op.gate, at);
      return make_pack([&](int i) { return u[i] * silu(gate[i]); });
    }
    if (!op.residual) return u;
    add_scaled(u, load<Access>(op.residual, at));
    Access::store(op.sum, at, u);
    // The backward pass sees only the stored sum, so that is what is normalised.
    return op.sum.dtype == DType::f32 ? u : Aligned::widen(Aligned::narrow(u));
  }

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const int64_t item = block_index().x * layout.groups + layout.group();
    const auto holds = [&](int pack) { return item < layout.items && layout.column(pack) < op.x.width; };
    Pack<> u[Packs];
    float squares = 0;
    MBRIDGE_UNROLL
    for (int p = 0; p < Packs; ++p) {
      u[p] = holds(p) ? input(layout.place(item, p)) : Pack<>{};
      squares += dot(u[p], u[p]);
    }
    squares = group_reduce(squares, Plus{}, layout.members, shared.values);
    const float r = inverse_root(squares / static_cast<float>(op.x.width) + op.epsilon);
    MBRIDGE_UNROLL
    for (int p = 0; p < Packs; ++p) {
      if (!holds(p)) continue;
      const Place at = layout.place(item, p);
      if (at.column == 0) *op.inverse_rms.at<float>(at.row, at.head) = r;
      const Pack<> weight = load<Access>(op.weight, {0, block_index().y, at.column});
      Access::store(op.y, at, make_pack([&](int i) { return u[p][i] * r * weight[i]; }));
    }
  }
};

// Blocks stay for many items, and each leaves one row of partial sums for the weight's gradient.
template <class Access, int Packs>
struct NormBackwardKernel {
  static constexpr int max_threads = most_members;
  struct Shared {
    float per_warp[max_threads / warp_size];
    Pack<> dweight[max_threads];
  };
  using Raw = typename Access::template Raw<>;
  ops::RmsNormBackward op;
  Layout layout;
  Tensor partials;

  struct Inputs {
    Raw x, dy, weight, extra;  // extra is the gate or dsum
  };

  MBRIDGE_DEVICE Inputs fetch(Place at) const {
    const ops::RmsNorm& f = op.forward;
    return {Access::fetch(f.sum ? f.sum : f.x, at), Access::fetch(op.dy, at),
            Access::fetch(f.weight, {0, block_index().y, at.column}),
            f.gate || op.dsum ? Access::fetch(f.gate ? f.gate : op.dsum, at) : Raw{}};
  }

  MBRIDGE_DEVICE Pack<> normed(const Inputs& in, float r) const {
    const Pack<> x = Access::widen(in.x), gate = Access::widen(in.extra);
    if (op.forward.gate) return make_pack([&](int i) { return x[i] * silu(gate[i]) * r; });
    return make_pack([&](int i) { return x[i] * r; });
  }

  MBRIDGE_DEVICE void store(Place at, const Inputs& in, const Pack<>& du) const {
    const Pack<> x = Access::widen(in.x), extra = Access::widen(in.extra);
    if (op.forward.gate) {
      Access::store(op.dgate, at, make_pack([&](int i) { return du[i] * x[i] * silu_slope(extra[i]); }));
      Access::store(op.dx, at, make_pack([&](int i) { return du[i] * silu(extra[i]); }));
    } else {
      Access::store(op.dx, at, make_pack([&](int i) { return du[i] + extra[i]; }));
    }
  }

  MBRIDGE_DEVICE void operator()(Shared& shared) const {
    const ops::RmsNorm& f = op.forward;
    const auto inside = [&](int pack) { return layout.column(pack) < f.x.width; };

    Pack<> dweight[Packs] = {};

    for (int64_t first = block_index().x * layout.groups; first < layout.items;
         first += grid_blocks().x * layout.groups) {
      const int64_t item = first + layout.group();
      const bool present = item < layout.items;
      const Place head = layout.place(item, 0);
      const float r = present ? *f.inverse_rms.at<float>(head.row, head.head) : 0;
      // Inputs stay in registers for the second half if there is room, and are read again if not.
      Inputs kept[Packs];
      MBRIDGE_UNROLL
      for (int p = 0; p < Packs; ++p)
        kept[p] = Packs <= 2 && present && inside(p) ? fetch(layout.place(item, p)) : Inputs{};
      const auto inputs = [&](int pack) { return Packs <= 2 ? kept[pack] : fetch(layout.place(item, pack)); };
      float along = 0;
      MBRIDGE_UNROLL
      for (int p = 0; p < Packs; ++p) {
        if (!present || !inside(p)) continue;
        const Inputs in = inputs(p);
        const Pack<> n = normed(in, r), dy = Access::widen(in.dy);
        const Pack<> term = make_pack([&](int i) { return dy[i] * n[i]; });
        add_scaled(dweight[p], term);
        along += dot(term, Access::widen(in.weight));
      }
      along = group_reduce(along, Plus{}, layout.members, shared.per_warp) / static_cast<float>(f.x.width);
      MBRIDGE_UNROLL
      for (int p = 0; p < Packs; ++p) {
        if (!present || !inside(p)) continue;
        const Inputs in = inputs(p);
        const Pack<> n = normed(in, r), dy = Access::widen(in.dy), weight = Access::widen(in.weight);
        store(layout.place(item, p), in, make_pack([&](int i) { return r * (dy[i] * weight[i] - n[i] * along); }));
      }
    }
    if (!op.dweight) return;
    MBRIDGE_UNROLL
    for (int p = 0; p < Packs; ++p) {
      shared.dweight[thread_index()] = dweight[p];
      sync_block();
      if (layout.group() == 0 && inside(p)) {
        for (int g = 1; g < layout.groups; ++g)
          add_scaled(dweight[p], shared.dweight[g * layout.members + thread_index()]);
        Access::store_floats(partials, {block_index().x, block_index().y, layout.column(p)}, dweight[p]);
      }
      sync_block();
    }
  }
};

// A warp takes one head of one token. Its second reading comes from the cache.
template <class Access>
struct CentreKernel {
  static constexpr int max_threads = 256;
  ops::Centre op;

  MBRIDGE_DEVICE void operator()() const {
    const Place own{global_warp() / op.x.heads, global_warp() % op.x.heads, int64_t{lane_index()} * pack_size};
    const int64_t end = own.row < op.x.rows ? op.x.width : 0;
    const Pack<> ones = make_pack([](int) { return 1.0F; });
    float total = 0;
    for (Place at = own; at.column < end; at.column += warp_size * pack_size)
      total += dot(load<Access>(op.x, at), ones);
    const float mean = warp_reduce(total, Plus{}, 1, warp_size) / static_cast<float>(op.x.width);
    for (Place at = own; at.column < end; at.column += warp_size * pack_size) {
      const Pack<> x = load<Access>(op.x, at);
      Access::store(op.y, at, make_pack([&](int i) { return x[i] - mean; }));
    }
  }
};

// Calls run(Access, packs per thread), each as a type.
template <int MostPacks, class Run>
void choose_kernel(Context& context, const ops::RmsNorm& op, std::initializer_list<Tensor> tensors, Run run) {
  constexpr int per_pack = most_members * pack_size, widest = per_pack * MostPacks;
  if (op.x.width > widest) fail("the CUDA back end normalises at most {} elements, not {}", widest, op.x.width);
  if (op.gate && op.residual) fail("a norm takes a gate or a residual, not both");
  const auto run_wide = [&](auto access) {
    if (op.x.width > 4 * per_pack) return run(access, std::integral_constant<int, MostPacks>{});
    run(access, std::integral_constant<int, 4>{});
  };
  if (!all_aligned(tensors)) {
    context.note("scalar access");
    return run_wide(Anywise{});
  }
  if (op.x.width > 2 * per_pack) return run_wide(Aligned{});
  run(Aligned{}, std::integral_constant<int, 2>{});
}

}  // namespace

template <>
void enqueue(Context& context, const ops::Centre& op) {
  launch_over<CentreKernel>(context, {op.x, op.y}, warps_for(op.x.rows * op.x.heads), op);
}

template <>
void enqueue(Context& context, const ops::RmsNorm& op) {
  // DoRA takes the norms of a weight's rows, which are wider than any activation that is normalised.
  choose_kernel<8>(context, op, {op.x, op.residual, op.gate, op.weight, op.sum, op.y}, [&](auto access, auto packs) {
    const Layout layout(op, packs);
    launch(context, layout.grid(op), NormKernel<decltype(access), decltype(packs)::value>{op, layout});
  });
}

template <>
void enqueue(Context& context, const ops::RmsNormBackward& op) {
  const ops::RmsNorm& f = op.forward;
  if (f.gate && op.dsum) fail("a gated norm has no sum, so it takes no gradient of one");
  const auto run = [&](auto access, auto packs) {
    const Layout layout(f, packs);
    const int64_t resident = context.device().multiprocessors * std::max(1, 512 / (layout.members * layout.groups));
    const Grid grid = layout.grid(f, std::max<int64_t>(1, resident / f.weight.heads));
    const Tensor partials = context.scratch_matrix(DType::f32, grid.blocks.x, f.weight.count());
    launch(
        context, grid,
        NormBackwardKernel<decltype(access), decltype(packs)::value>{op, layout, partials.with_heads(f.weight.heads)});
    add_partials(context, partials, op.dweight);
  };
  choose_kernel<4>(context, f, {f.sum ? f.sum : f.x, f.gate, f.weight, op.dy, op.dsum, op.dx, op.dgate}, run);
}

}  // namespace mbridge::cuda
