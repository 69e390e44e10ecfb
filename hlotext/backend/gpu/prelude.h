// What every kernel may use. It needs no header, so NVRTC alone compiles it.
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
#define HELPER static __device__ __forceinline__

// Neighbouring elements that move in one access of up to 16 bytes.
template <typename T, int N> struct __align__(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Pack { T at[N]; };

template <typename To, typename From> HELPER To bit_cast(From x) {
  union { From from; To to; } both;
  both.from = x;
  return both.to;
}
template <typename T> HELPER T infinity() { return bit_cast<float>(0x7F800000u); }
template <typename T> HELPER T not_a_number() { return bit_cast<float>(0x7FC00000u); }

// NaN wins, and -0 is below +0. fmax would drop the NaN.
HELPER double maximum(double a, double b) {
  return a == b ? bit_cast<double>(bit_cast<u64>(a) & bit_cast<u64>(b)) : a > b || a != a ? a : b;
}
HELPER double minimum(double a, double b) { return -maximum(-a, -b); }
#if __CUDA_ARCH__ >= 800
HELPER float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
HELPER float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
HELPER float maximum(float a, float b) {
  return a == b ? bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b)) : a > b || a != a ? a : b;
}
HELPER float minimum(float a, float b) { return -maximum(-a, -b); }
#endif

#ifdef __CUDA_ARCH__
HELPER float from_half(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
HELPER u16 to_half(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#endif

template <typename T, typename F> HELPER T saturate(F x, T low, T high, F past_high) {
  return x != x ? T(0) : x <= F(low) ? low : x >= past_high ? high : T(x);
}

template <typename T> HELPER T shuffle_xor(T x, int distance) {
  return T(__shfl_xor_sync(0xFFFFFFFFu, x + decltype(x + x)(-0.0), distance));
}
