// CUDA's built-ins for g++, so that the host can run the source that a GPU would.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared_memory")))
#define __syncthreads() simulator_barrier(__LINE__)

struct SimulatorIndex { unsigned x; };
extern "C" {
extern SimulatorIndex threadIdx, blockIdx;
void simulator_barrier(int line);
unsigned long long simulator_shuffle(unsigned long long bits, int distance);
void simulator_atomic(void* address, unsigned long size);
extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

#define ONE(name) float name##f(float); double name(double);
#define TWO(name) float name##f(float, float); double name(double, double);
ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(sqrt) ONE(cbrt) ONE(erf) ONE(fabs)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(sinh) ONE(cosh) ONE(tanh)
ONE(asinh) ONE(acosh) ONE(atanh) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint)
TWO(pow) TWO(hypot) TWO(atan2) TWO(fmod) TWO(copysign)
float fmaf(float, float, float);
double fma(double, double, double);

#define UNCHECKED __attribute__((no_sanitize("thread", "undefined")))
UNCHECKED char* simulator_shared_edge(int end) { return end ? __stop_shared_memory : __start_shared_memory; }
}

static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
static inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
static inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

#ifdef __aarch64__
#define _Float16 __fp16
#endif
static inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

template <typename T> static inline T __shfl_xor_sync(unsigned, T x, int distance) {
  union { T value; unsigned long long bits; } both = {x};
  both.bits = simulator_shuffle(both.bits, distance);
  return both.value;
}

// Only one thread runs at a time, so a plain update is atomic.
template <typename T> UNCHECKED static T atomicAdd(T* address, T x) {
  simulator_atomic(address, sizeof(T));
  const T old = *address;
  *address = old + x;
  return old;
}
template <typename T> UNCHECKED static T atomicCAS(T* address, T expected, T x) {
  simulator_atomic(address, sizeof(T));
  const T old = *address;
  if (old == expected) *address = x;
  return old;
}
