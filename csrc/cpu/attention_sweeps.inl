// Attention, a tile of scores at a time. Forward keeps a running maximum and sum for each query.
// Backward works the weights out again from those, and draws the same noise.

// A task is one tile of one head's queries.
inline void attention_forward(const Attention& job, int64_t first, int64_t last) {
  Tiles t(job);
  Scratch total(kTile), output_t(t.value_width * kTile), output(kTile * t.value_width);
  const float level = t.keep * 65536.0f;

  for (int64_t task = first; task < last; ++task) {
    const int64_t head = task / job.query_tiles();
    t.start_head(head / job.heads, head % job.heads);
    t.start_queries(task % job.query_tiles() * kTile);
    fill(t.largest, kTile, kLowest);
    fill(total, kTile, 0.0f);
    bool started = false;

    t.for_each_tile([&] {
      const int64_t keys = t.key_count;
      for (int64_t q = 0; q < t.columns; q += kWidth) {
        float* scores = t.scores_t + q;
        const Floats before = load<Floats>(t.largest + q);
        Floats even = before, odd = load<Floats>(scores + (keys - 1) * kTile), sum{};
        for (int64_t key = 0; key + 1 < keys; key += 2) {
          const Floats a = load<Floats>(scores + key * kTile);
          const Floats b = load<Floats>(scores + (key + 1) * kTile);
          even = a > even ? a : even, odd = b > odd ? b : odd;
        }
        const Floats largest = odd > even ? odd : even;
        const uint16_t* bits = t.draws(q);
        for (int64_t key = 0; key < keys; ++key) {
          const Floats weight = exp_of_negative(load<Floats>(scores + key * kTile) - largest);
          sum += weight;
          store(scores + key * kTile,
                load_draws(bits + key * kNoiseRun) >= level ? Floats{} : weight);
        }
        const Floats shrink = exp_of_negative(before - largest);
        store(t.largest + q, largest);
        store(total + q, load<Floats>(total + q) * shrink + sum);
        for (int64_t i = q; started && i < job.value_width * kTile; i += kTile) {
          store(output_t + i, load<Floats>(output_t + i) * shrink);
        }
      }
      const float* values = t.values + t.first_key * t.value_width;
      multiply<1>({values, 1, t.value_width, t.scores_t, kTile, output_t, kTile, job.value_width,
                   keys, t.columns, started});
      started = true;
    });

    for (int64_t q = 0; q < t.columns; q += kWidth) {
      const Floats sum = load<Floats>(total + q);
      const Floats share = sum == 0.0f ? Floats{} : 1.0f / sum;  // A query may see no key.
      store(total + q, share);
      for (int64_t i = q; i < job.value_width * kTile; i += kTile) {
        store(output_t + i, started ? load<Floats>(output_t + i) * share : Floats{});
      }
    }
    transpose(output_t, kTile, t.value_width, t.columns, output, t.value_width, 1.0f / t.keep);
    Rows(job.output, t.batch, t.head)
        .write(t.first_query, t.query_count, job.value_width, output, t.value_width);
    float* softmax = t.softmax();
    for (int64_t q = 0; q < t.query_count; ++q)
      softmax[2 * q] = t.largest[q], softmax[2 * q + 1] = total[q];
  }
}

class AttentionBackward {
 public:
  explicit AttentionBackward(const Attention& job)
      : job(job),
        t(job),
        grad_keys(job.keys * t.width),
        grad_values(job.keys * t.value_width),
        grad_queries_t(t.width * kTile),
        upstream(kTile * t.value_width),
        upstream_t(t.value_width * kTile),
        output_t(t.value_width * kTile),
        share(kTile),
        mean(kTile),
        grad_scores_t(kTile * kTile),
        spare(kTile * std::max<int64_t>({kTile, t.width, t.value_width})) {}

  void run(int64_t batch, int64_t head) {
    t.start_head(batch, head);
    std::fill_n(+grad_keys, job.keys * t.width, 0.0f);
    std::fill_n(+grad_values, job.keys * t.value_width, 0.0f);
    double grad_logit = 0.0;
    for (int64_t first = 0; first < job.queries; first += kTile) {
      start_queries(first);
      t.for_each_tile([&] { grad_logit += tile(); });
      transpose(grad_queries_t, kTile, t.width, t.columns, spare, t.width, float(job.scale));
      Rows(job.grad_query, batch, head).write(first, t.query_count, job.width, spare, t.width);
    }
    Rows(job.grad_key, batch, head).write(0, job.keys, job.width, grad_keys, t.width);
    Rows(job.grad_value, batch, head)
        .write(0, job.keys, job.value_width, grad_values, t.value_width);
    job.grad_logit[batch * job.heads + head] = float(grad_logit);
  }

 private:
  void start_queries(int64_t first) {
    t.start_queries(first);
    for (int64_t i = 0; i < t.query_count * t.width; ++i) t.queries[i] *= float(job.scale);
    t.read_queries(job.grad_output, job.value_width, upstream, t.value_width);
    transpose(upstream, t.value_width, t.columns, t.value_width, upstream_t, kTile);
    t.read_queries(job.output, job.value_width, spare, t.value_width);
    transpose(spare, t.value_width, t.columns, t.value_width, output_t, kTile);
    for (int64_t q = 0; q < t.columns; q += kWidth) {
      Floats sum{};
      for (int64_t i = q; i < job.value_width * kTile; i += kTile) {
        sum += load<Floats>(upstream_t + i) * load<Floats>(output_t + i);
      }
      store(mean + q, sum);
    }
    const float* softmax = t.softmax();
    for (int64_t q = 0; q < t.columns; ++q) {
      t.largest[q] = q < t.query_count ? softmax[2 * q] : kInfinity;
      share[q] = q < t.query_count ? softmax[2 * q + 1] : 0.0f;
    }
    std::fill_n(+grad_queries_t, t.width * kTile, 0.0f);
  }

  // Returns the tile's share of the logit's gradient.
  float tile() {
    const int64_t keys = t.key_count, width = t.width, value_width = t.value_width;
    const int64_t by_key = t.first_key * width, by_value = t.first_key * value_width;
    const float level = t.keep * 65536.0f, scale = 1.0f / t.keep;
    multiply<0>({t.values + by_value, value_width, 1, upstream_t, kTile, grad_scores_t, kTile, keys,
                 job.value_width, t.columns, false});

    Floats terms{};
    for (int64_t q = 0; q < t.columns; q += kWidth) {
      const Floats largest = load<Floats>(t.largest + q), own = load<Floats>(share + q);
      const Floats centre = load<Floats>(mean + q);
      const uint16_t* bits = t.draws(q);
      float *scores = t.scores_t + q, *slopes = grad_scores_t + q;
      for (int64_t key = 0; key < keys; ++key) {
        const Floats weight = exp_of_negative(load<Floats>(scores + key * kTile) - largest) * own;
        const Floats kept = load_draws(bits + key * kNoiseRun) >= level ? Floats{} : weight * scale;
        const Floats slope = load<Floats>(slopes + key * kTile);
        terms += (weight - kept) * slope;
        store(scores + key * kTile, kept);
        store(slopes + key * kTile, kept * slope - weight * centre);
      }
    }

    multiply<kTile>({t.scores_t, kTile, 1, upstream, value_width, grad_values + by_value,
                     value_width, keys, t.query_count, value_width, true});
    multiply<kTile>({grad_scores_t, kTile, 1, t.queries, width, grad_keys + by_key, width, keys,
                     t.query_count, width, true});
    multiply<1>({t.keys + by_key, 1, width, grad_scores_t, kTile, grad_queries_t, kTile, job.width,
                 keys, t.columns, true});
    if (job.grad_mask.data) add_to_mask_gradient();

    return 0.5f * sum_of_lanes(terms);
  }

  void add_to_mask_gradient() {
    transpose(grad_scores_t, kTile, t.key_count, t.columns, spare, kTile);
    const Rows gradient(job.grad_mask, t.batch, t.head);
    for (int64_t q = 0; q < t.query_count; ++q) {
      float* __restrict row = gradient.at<float>(t.first_query + q) + t.first_key;
      const float* __restrict own = spare + q * kTile;
      for (int64_t key = 0; key < t.key_count; ++key) row[key] += own[key];
    }
  }

  const Attention& job;
  Tiles t;
  Scratch grad_keys, grad_values, grad_queries_t, upstream, upstream_t, output_t;
  Scratch share, mean;  // For each query: one over its sum, and its weights' mean gradient.
  Scratch grad_scores_t, spare;
};

// A task is one head, of one example or of them all.
inline void attention_backward(const Attention& job, int64_t first, int64_t last) {
  AttentionBackward sweep(job);
  const int64_t examples = job.batches_in_task();
  for (int64_t task = first; task < last; ++task) {
    for (int64_t i = 0; i < examples; ++i)
      sweep.run(task / job.heads * examples + i, task % job.heads);
  }
}
