// The C library's functions on vectors, within a few ulps. The common ones are Taylor series on a reduced range.
// The others, and the lanes whose arguments are out of the ordinary, go to the C library one lane at a time.

INLINE F spread(float x) { return x - F{}; }
INLINE F fabsf(F x) { return (F)((U)x & 0x7fffffffu); }
INLINE F with_sign(F size, F sign) { return (F)((U)size | ((U)sign & 0x80000000u)); }
INLINE F negated(F x, U top_bit) { return (F)((U)x ^ (top_bit & 0x80000000u)); }

#define BY_LANE(name) OUTLINE F name(F x) { for (int l = 0; l < WIDTH; l++) x[l] = name(x[l]); return x; }
#define PATCH(result, odd, call) if (__builtin_expect(any(odd), 0)) for (int l = 0; l < WIDTH; l++) if ((odd)[l]) result[l] = call

BY_LANE(acoshf) BY_LANE(asinhf) BY_LANE(atanhf) BY_LANE(cbrtf) BY_LANE(coshf) BY_LANE(sinhf)
BY_LANE(erff) BY_LANE(erfcf) BY_LANE(roundf)

OUTLINE F powf(F x, F y) {
  F result = y == 2.0f ? x * x : x;
  const I odd = (y != 2.0f) & (y != 1.0f);
  PATCH(result, odd, powf(x[l], y[l]));
  return result;
}

// The compilers have no square root of a vector, so these name the instruction where there is one.
INLINE F sqrtf(F x) {
#if defined(__AVX__)
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#elif defined(__aarch64__)
  asm("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
  EACH_LANE(l) x[l] = __builtin_sqrtf(x[l]);
#endif
  return x;
}

INLINE F rintf(F x) { return fabsf(x) < 0x1p23f ? with_sign(fabsf(x) + 0x1p23f - 0x1p23f, x) : x; }
INLINE F floorf(F x) { return rintf(x) > x ? rintf(x) - 1.0f : rintf(x); }
INLINE F ceilf(F x) { return neg_(floorf(neg_(x))); }

OUTLINE F fmodf(F x, F y) {
  F result = with_sign(fabsf(x) < fabsf(y) ? fabsf(x) : fabsf(x) - fabsf(y), x);
  const I odd = ~(fabsf(x) < 2.0f * fabsf(y));
  PATCH(result, odd, fmodf(x[l], y[l]));
  return result;
}

// sin(x + quarters * pi / 2). Here pi / 2 comes in three parts, whose products with the turns are exact.
INLINE F turned_sine(F x, unsigned quarters) {
  const F shifted = x * 0.636619772f + 0x1.8p23f;  // which rounds it, and leaves it in the lowest bits
  const F turns = shifted - 0x1.8p23f;
  const F r = x - turns * 1.5703125f - turns * 4.837512969970703e-4f - turns * 7.549789954891882e-8f;
  const F q = r * r;
  const F sine = r * (1.0f + q * (-1.0f / 6 + q * (1.0f / 120 + q * (-1.0f / 5040 + q * (1.0f / 362880)))));
  const F cosine = 1.0f + q * (-0.5f + q * (1.0f / 24 + q * (-1.0f / 720 + q * (1.0f / 40320 - q * (1.0f / 3628800)))));
  const U quadrant = (U)shifted + quarters;
  return negated((quadrant & 1u) != 0u ? cosine : sine, quadrant << 30);
}

OUTLINE F sinf(F x) {
  F result = x == 0.0f ? x : turned_sine(x, 0);
  const I odd = fabsf(x) > 256.0f;
  PATCH(result, odd, sinf(x[l]));
  return result;
}

OUTLINE F cosf(F x) {
  F result = turned_sine(x, 1);
  const I odd = fabsf(x) > 256.0f;
  PATCH(result, odd, cosf(x[l]));
  return result;
}

OUTLINE F tanf(F x) { return sinf(x) / cosf(x); }

OUTLINE F atan2f(F y, F x) {
  const I steep = fabsf(y) > fabsf(x);
  const F low = steep ? fabsf(x) : fabsf(y);
  const F high = steep ? fabsf(y) : fabsf(x);
  const I diagonal = low > 0.414213562f * high;  // then the angle is measured from pi / 4
  const F t = (diagonal ? low - high : low) / (diagonal ? low + high : high == 0.0f ? spread(1.0f) : high);
  const F q = t * t;
  F series = spread(1.0f / 17);
  UNROLL for (int k = 15; k > 1; k -= 2) series = 1.0f / k - q * series;
  F angle = t - t * q * series + (diagonal ? spread(0.785398163f) : F{});
  angle = steep ? 1.57079633f - angle : angle;
  F result = with_sign((I)x < 0 ? 3.14159265f - angle : angle, y);
  const I odd = ~(low + high < 0x1p127f);
  PATCH(result, odd, atan2f(y[l], x[l]));
  return result;
}

OUTLINE F atanf(F x) { return atan2f(x, spread(1.0f)); }
OUTLINE F asinf(F x) { return atan2f(x, sqrtf((1.0f - x) * (1.0f + x))); }
OUTLINE F acosf(F x) { return atan2f(sqrtf((1.0f - x) * (1.0f + x)), x); }

// exp(x) is scale * (1 + the result), for x up to 87 in size.
INLINE F exp_parts(F x, F& scale) {
  const F doublings = rintf(x * 1.44269504f);
  const F r = x - doublings * 0.693359375f + doublings * 2.12194440e-4f;
  scale = (F)((__builtin_convertvector(doublings, I) + 127) << 23);
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}

OUTLINE F expm1f(F x) {
  F scale;
  const F rest = exp_parts(x, scale);
  F result = x == 0.0f ? x : scale * rest + (scale - 1.0f);
  const I odd = fabsf(x) > 87.0f;
  PATCH(result, odd, expm1f(x[l]));
  return result;
}

OUTLINE F tanhf(F x) {
  const F grown = expm1f(2.0f * (fabsf(x) > 10.0f ? spread(10.0f) : fabsf(x)));
  return with_sign(grown / (grown + 2.0f), x);
}

EXPONENTIALS(F, I)
