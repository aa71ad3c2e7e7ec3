// One AdamW step, written once over a value type V.
//
// Include this text as formulas.inc describes, in a namespace that also
// provides Div, Sqrt and Abs, after moe/math/adamw.h.

// The moments of an idle expert decay for ever. They stop at 0 rather than
// among the subnormal numbers, on which many CPUs are a hundred times slower.
template <typename V>
MOE_FORMULA V FlushSubnormal(V x) {
  return IfLess(Abs(x), Splat(x, 0x1p-126F), Splat(x, 0), x);
}

// Returns the new weight, and updates the moments.
template <typename V>
MOE_FORMULA V UpdateWeight(const AdamWStep& step, V gradient, V weight,
                           V& first_moment, V& second_moment) {
  const V g = Mul(gradient, Splat(gradient, step.gradient_scale));
  first_moment = FlushSubnormal(Add(Mul(Splat(g, step.beta1), first_moment),
                                    Mul(Splat(g, step.one_minus_beta1), g)));
  second_moment =
      FlushSubnormal(Add(Mul(Splat(g, step.beta2), second_moment),
                         Mul(Mul(Splat(g, step.one_minus_beta2), g), g)));
  const V direction =
      Div(first_moment, Add(Sqrt(second_moment), Splat(g, step.epsilon)));
  return Sub(Mul(Splat(g, step.decay), weight),
             Mul(Splat(g, step.step_size), direction));
}
