// The activations and their derivatives, written once over a value type V.
//
// Include this text inside a namespace that provides, for V: Add, Sub, Mul,
// Logistic(v), Splat(like, float), IfLess(a, b, yes, no), and the macro
// MOE_FORMULA for a function's attributes. Limits are selections rather than
// minima, so that NaN passes through. A caller that ignores a derivative does
// not pay for it.

// z * sigmoid(t), where t is a function of z with derivative `t_slope`.
template <typename V>
MOE_FORMULA V TimesLogistic(V z, V t, V t_slope, V& slope) {
  const V s = Logistic(t);
  const V value = Mul(z, s);
  slope = Add(s, Mul(Mul(value, Sub(Splat(z, 1), s)), t_slope));
  return value;
}

// Returns f(z), and f'(z) in `slope`.
template <typename V>
MOE_FORMULA V Activate(const Activation& activation, V z, V& slope) {
  const V zero = Splat(z, 0);
  switch (activation.function) {
    case Activation::Function::kSilu: {
      const V factor = Splat(z, activation.silu_slope);
      return TimesLogistic(z, Mul(factor, z), factor, slope);
    }
    case Activation::Function::kGeluTanh: {
      // (1 + tanh(t)) / 2 is sigmoid(2 t), for t = sqrt(2 / pi) (z + 0.044715
      // z^3).
      const V linear = Splat(z, 1.5957691216F);
      const V cubic = Mul(Splat(z, 1.5957691216F * 0.044715F), Mul(z, z));
      return TimesLogistic(z, Mul(z, Add(linear, cubic)),
                           Add(linear, Mul(Splat(z, 3), cubic)), slope);
    }
    case Activation::Function::kRelu:
      slope = IfLess(zero, z, Splat(z, 1), zero);
      return IfLess(z, zero, zero, z);
    case Activation::Function::kReluSquared: {
      const V positive = IfLess(z, zero, zero, z);
      slope = Add(positive, positive);
      return Mul(positive, positive);
    }
    case Activation::Function::kIdentity:
      break;
  }
  slope = Splat(z, 1);
  return z;
}

// Returns the gated value, and its derivatives by `gate` and by `up`.
template <typename V>
MOE_FORMULA V ActivateGated(const Activation& activation, V gate, V up,
                            V& by_gate, V& by_up) {
  const V zero = Splat(gate, 0);
  const V gate_limit = Splat(gate, activation.gate_limit);
  const V activated_limit = Splat(gate, activation.activated_limit);
  const V highest = Splat(gate, activation.up_limit);
  const V lowest = Splat(gate, -activation.up_limit);

  V slope = zero;
  const V free =
      Activate(activation, IfLess(gate_limit, gate, gate_limit, gate), slope);
  const V activated = IfLess(activated_limit, free, activated_limit, free);
  const V factor =
      Add(IfLess(highest, up, highest, IfLess(up, lowest, lowest, up)),
          Splat(gate, activation.up_offset));

  by_gate = IfLess(gate_limit, gate, zero,
                   IfLess(activated_limit, free, zero, Mul(slope, factor)));
  by_up = IfLess(highest, up, zero, IfLess(up, lowest, zero, activated));
  return Mul(activated, factor);
}
