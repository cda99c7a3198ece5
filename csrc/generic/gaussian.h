// One token of a probabilistic adapter: (mu, logvar) = gains * hidden, and z = mu + eps * exp(logvar / 2).

// As in gaussian_reference.py.
constexpr float kMaxLogvar = 16;

// The posterior of kLanes values, from `j` on.
struct Posterior {
  F mu, logvar, deviation, variance_minus_one;

  OL_INLINE Posterior(const Draw &job, int64_t j) {
    mu = load<F>(job.hidden + j) * load<F>(job.gains + j);
    logvar = load<F>(job.hidden + job.rank + j) * load<F>(job.gains + job.rank + j);
    // A NaN passes both limits.
    logvar = logvar > kMaxLogvar ? splat(kMaxLogvar) : logvar;
    const Exponential split(logvar < -170.0f ? splat(-85) : logvar / 2);
    // Near 0 the KL is what is left without the 1, so that is taken from the power first.
    const F minus_one = split.rest + (split.power - 1);
    deviation = split.rest + split.power;
    variance_minus_one = minus_one * (minus_one + 2);
  }
};

float draw(const Draw &job, uint8_t *z) {
  F total = {};
  for (int64_t j = 0; j < job.rank; j += kLanes) {
    const Posterior own(job, j);
    total += own.variance_minus_one - own.logvar + own.mu * own.mu;
    store_floats(z + 2 * j, OL_BF16, job.eps ? own.mu + load<F>(job.eps + j) * own.deviation : own.mu);
  }
  return sum_lanes(total) / 2;
}

void draw_backward(const Draw &job, const float *grad_z, float grad_kl, float kept, uint8_t *grad_hidden,
                   float *grad_gains) {
  for (int64_t j = 0; j < job.rank; j += kLanes) {
    const Posterior own(job, j);
    const F given = load<F>(grad_z + j),
            by_noise = job.eps ? given * load<F>(job.eps + j) * own.deviation : F{};
    const F by_both = (by_noise + grad_kl * own.variance_minus_one) / 2;
    const F grads[2] = {given + grad_kl * own.mu, own.logvar >= kMaxLogvar ? F{} : by_both};
    for (int part = 0; part < 2; ++part) {
      const int64_t at = part * job.rank + j;
      store_floats(grad_hidden + 2 * at, OL_BF16, grads[part] * load<F>(job.gains + at) * (1 / kept));
      store(grad_gains + at, load<F>(grad_gains + at) + grads[part] * load<F>(job.hidden + at));
    }
  }
}

void scale_row(const uint8_t *row, float gain, int64_t rank, uint8_t *out) {
  for (int64_t j = 0; j < rank; j += kLanes) {
    store_floats(out + 2 * j, OL_BF16, load_floats(row + 2 * j, OL_BF16) * gain);
  }
}

float row_dot(const uint8_t *row, const float *other, int64_t rank) {
  F total = {};
  for (int64_t j = 0; j < rank; j += kLanes) total += load_floats(row + 2 * j, OL_BF16) * load<F>(other + j);
  return sum_lanes(total);
}

constexpr GaussianKernels kGaussian = {draw, draw_backward, scale_row, row_dot};
