// The one tile loop of every GEMM. docs/design/gemm.md describes the three parts that it takes.
#pragma once

#include "jax_ext/gemm/config.cuh"
#include "jax_ext/gemm/gather.cuh"
#include "jax_ext/gemm/pipeline.cuh"

namespace jax_ext::gemm {

// The block's dynamic shared memory.
template <typename Config, typename Scheduler, typename Epilogue>
struct Storage {
  typename Pipeline<Config>::Stage stages[Config::kStages];
  typename Epilogue::Staging staging;
  typename Pipeline<Config>::Barriers barriers;
  typename Scheduler::Control scheduler;
  typename Epilogue::Control epilogue;
};

struct NoControl {};

// What a scheduler has unless it says otherwise. One thread calls `prepare` before the others
// start.
struct SchedulerDefaults {
  using Control = NoControl;
  static constexpr bool kHasEmptyTiles = false;  // Of no steps, whose results are zero.
  static constexpr bool kHasSeveralTiles = true;
  static constexpr bool kKnowsFirstTile = true;  // Without shared memory.
  static constexpr bool kSharesTiles = false;    // Its epilogue then needs `drop`.

  __device__ __forceinline__ void attach(Control&) {}
  __device__ __forceinline__ void prepare() {}
  // The warp after the one that loads calls this.
  __device__ __forceinline__ void deal() {}
  // The thread that loads calls these: before a tile, after each step, and after the last tile.
  __device__ __forceinline__ void start_loading(auto& /*producer*/, int /*steps*/) {}
  __device__ __forceinline__ void loaded(int /*steps_left*/) {}
  __device__ __forceinline__ void finish_loading(auto& /*producer*/) {}
  // Consumers call these. `combine` says whether this warp then holds whole sums.
  __device__ __forceinline__ bool combine(auto& /*sum*/, auto /*ticket*/, const Work&,
                                          auto& /*stages*/) {
    return true;
  }
  __device__ __forceinline__ void finish(auto& /*consumer*/) {}
};

// What an epilogue has unless it says otherwise.
struct EpilogueDefaults {
  using Control = NoControl;
  static constexpr bool kUnrollsSteps = true;

  __device__ __forceinline__ void prepare() {}
  // The thread that loads calls this after each step.
  __device__ __forceinline__ void prefetch(const Work&, int /*steps_left*/) const {}
  // The main loop's steps from one of the epilogue's to the next.
  __device__ __forceinline__ int gap(int /*steps*/) const { return 1; }
  __device__ __forceinline__ int delay(int /*steps*/) const { return 0; }
  // Consumers call this a gap before each step.
  __device__ __forceinline__ void load_step(int) {}
  // Consumers call these before they `take` a tile, once the one before has left.
  __device__ __forceinline__ void start(const Work&) {}
  __device__ __forceinline__ void load_ahead() {}
  __device__ __forceinline__ void finish() {}
};

struct NothingBeside {
  __device__ __forceinline__ void operator()(int) const {}
};

// Every warp calls this once, after which it may use the barriers.
template <typename Config>
__device__ __forceinline__ void await_barriers() {
  if constexpr (Pipeline<Config>::kPartners > 1) {
    cluster_sync_relaxed();
  } else {
    // Unlike __syncthreads(), it may stand in each role's own branch.
    asm volatile("barrier.sync 0;" ::: "memory");
  }
}

template <typename Config, typename Scheduler, typename Mainloop, typename Epilogue>
__device__ __forceinline__ void produce(Producer<Config> producer, Scheduler& scheduler,
                                        Mainloop& mainloop, const Epilogue& epilogue) {
  typename Scheduler::Ticket ticket;
  decltype(scheduler.work(ticket)) work;
  auto move_to = [&](auto next) JAX_EXT_INLINE { ticket = next, work = scheduler.work(next); };
  // The first load should wait for nothing but the barriers.
  if constexpr (Scheduler::kKnowsFirstTile) move_to(scheduler.first(producer));
  await_barriers<Config>();
  if (!elect_one()) return;
  if constexpr (!Scheduler::kKnowsFirstTile) move_to(scheduler.first(producer));
  for (; scheduler.is_tile(ticket); move_to(scheduler.next(ticket, producer))) {
    scheduler.start_loading(producer, work.steps);
    auto load = mainloop.loader(work);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) {
      load(producer, step);
      scheduler.loaded(work.steps - step - 1);
      epilogue.prefetch(work, work.steps - step - 1);
    }
  }
  scheduler.finish_loading(producer);
  producer.drain();
}

// It takes the same stages as `produce`, for a scheduler that lets further warps `follow` it.
template <typename Config, typename Scheduler, typename Mainloop>
__device__ __forceinline__ void gather(Gatherer<Config> gatherer, Scheduler& scheduler,
                                       const Mainloop& mainloop) {
  for (auto ticket = scheduler.follow(); scheduler.is_tile(ticket); ticket = scheduler.follow()) {
    const auto work = scheduler.work(ticket);
    if (work.steps > 0) {
      mainloop.gather(gatherer, work);
    } else {
      gatherer.skip_step();
    }
  }
  gatherer.skip_step();
  gatherer.drain();
}

template <typename Config, typename Scheduler, typename Mainloop, typename Epilogue>
__device__ __forceinline__ void consume(Pipeline<Config> pipeline, int warp, Scheduler& scheduler,
                                        const Mainloop& mainloop, Epilogue& epilogue) {
  Consumer<Config> consumer(pipeline, warp / 4);
  // An epilogue with steps holds a tile, and stores it while the next is multiplied.
  constexpr int kSteps = Scheduler::kHasSeveralTiles ? Epilogue::kSteps : 0;
  bool holds = false;
  auto load_step = [&](int i) JAX_EXT_INLINE {
    if (holds) epilogue.load_step(i);
  };
  auto epilogue_step = [&](int i) JAX_EXT_INLINE {
    if constexpr (kSteps > 0) {
      if (holds) epilogue.step(i);
    }
  };

  // The epilogue starts on the first tile while that loads, and on later ones while the tensor
  // cores are busy.
  auto ticket = scheduler.first(consumer);
  bool is_first = Scheduler::kKnowsFirstTile;
  if (is_first && scheduler.is_tile(ticket)) epilogue.start(scheduler.work(ticket));
  for (; scheduler.is_tile(ticket); ticket = scheduler.next(ticket, consumer), is_first = false) {
    const auto work = scheduler.work(ticket);
    if constexpr (Scheduler::kHasEmptyTiles) {
      if (work.steps == 0) {
        consumer.leave_stage();
        epilogue.clear(work);
        continue;
      }
    }
    auto start = [&]() JAX_EXT_INLINE {
      if (!is_first) epilogue.start(work);
      epilogue.load_ahead();
    };
    const Interleaved<kSteps, Epilogue::kUnrollsSteps, decltype(load_step), decltype(epilogue_step),
                      decltype(start)>
        steps{load_step, epilogue_step, start, epilogue.gap(work.steps),
              epilogue.delay(work.steps)};
    mainloop.multiply(consumer, work, steps, [&](auto& sum) JAX_EXT_INLINE {
      if (scheduler.combine(sum, ticket, work, *pipeline.stages)) {
        epilogue.take(sum, work);
        holds = true;
      } else if constexpr (Scheduler::kSharesTiles) {
        // Or the registers of the tile before would stay taken while `combine` needs them.
        epilogue.drop(), holds = false;
      }
    });
  }
  if constexpr (Epilogue::kSteps > 0) {
    if (holds) epilogue.flush();
  }
  scheduler.finish(consumer);
  epilogue.finish();
}

// The body of a kernel with __launch_bounds__(Config::kThreads, 1). A warp that has done its part
// calls `beside_producer(0 to 3)` or `after_consumer(warp)`. Of what the parts' `prepare` writes,
// only Mbarrier::init is sure to reach other threads.
template <typename Config, typename Scheduler, typename Mainloop, typename Epilogue,
          typename Beside = NothingBeside, typename After = NothingBeside>
__device__ __forceinline__ void run(Scheduler scheduler, Mainloop mainloop, Epilogue epilogue,
                                    Beside beside_producer = {}, After after_consumer = {}) {
  // ptxas would work the address out again in every step, from a slow special register.
  uint32_t address = shared_address(&dynamic_shared<char>());
  asm volatile("" : "+r"(address));
  auto& storage =
      *static_cast<Storage<Config, Scheduler, Epilogue>*>(__cvta_shared_to_generic(address));
  static_assert(sizeof(storage) <= Config::kSharedBytes);
  const Pipeline<Config> pipeline{storage.stages, storage.barriers};
  // The shuffle tells the compiler that the value is uniform, which keeps it out of vector code.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  scheduler.attach(storage.scheduler);
  epilogue.attach(storage.staging, storage.epilogue, warp);

  constexpr int kConsumers = Config::kConsumers, kKept = Config::kProducerRegisters;
  const int beside = warp - 4 * kConsumers;
  if (elect_one()) {
    if (beside < 0) storage.barriers.init(warp);
    if (beside == 0) mainloop.prepare();
    if (beside == 1) scheduler.prepare();
    if (beside == 2) epilogue.prepare();
  }

  // Three warpgroups get 168 registers a thread; the consumers need the producer's spare ones.
  if (beside >= 0) {
    if constexpr (kConsumers == 2) shrink_registers<kKept>();
    // Two branches, or the other warps' code would lose its uniform registers to the lone thread.
    if (beside > 0) {
      await_barriers<Config>();
      if (beside == 1) scheduler.deal();
      if constexpr (Config::kGathers) {
        if (beside > 1) gather(Gatherer<Config>(pipeline, beside - 2), scheduler, mainloop);
      }
      beside_producer(beside);
    } else {
      produce(Producer<Config>(pipeline), scheduler, mainloop, epilogue);
      beside_producer(0);
    }
  } else {
    if constexpr (kConsumers == 2) grow_registers<(3 * 168 - kKept) / 16 * 8>();
    await_barriers<Config>();
    consume(pipeline, warp, scheduler, mainloop, epilogue);
    after_consumer(warp);
  }
}

}  // namespace jax_ext::gemm
