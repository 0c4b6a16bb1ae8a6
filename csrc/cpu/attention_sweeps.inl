// Attention, a tile of scores at a time. Forward keeps a running maximum and sum for each query.
// Backward works the weights out again from those, and draws the same noise.

// A task is one tile of one head's queries.
inline void attention_forward(const Attention& job, int64_t first, int64_t last) {
  Tiles t(job);
  Scratch total(kTile), output_t(t.value_width * kTile), output(kTile * t.value_width);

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
        const int32_t* words = t.kept(q);
        const Integers bits = bits_of_queries(q);
        for (int64_t key = 0; key < keys; ++key) {
          const Floats weight = exp_of_negative(load<Floats>(scores + key * kTile) - largest);
          sum += weight;
          store(scores + key * kTile, where_kept(words[key], bits, weight));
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

// The softmax's backward needs each query's mean slope under its weights. The saved output would
// give that, but rounded to 16 bits it spoils the query's gradient wherever keys share an offset.
// So a first pass over the keys sums it, and keeps the weights and slopes for the second.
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
        share(kTile),
        mean(kTile),
        total(kTile),
        lost(kTile),
        weights_t(job.keys * kTile),
        slopes_t(job.keys * kTile),
        spare(kTile * std::max<int64_t>({kTile, t.width, t.value_width})),
        counts(job.keys / kTile + 1) {}

  void run(int64_t batch, int64_t head) {
    t.start_head(batch, head);
    std::fill_n(+grad_keys, job.keys * t.width, 0.0f);
    std::fill_n(+grad_values, job.keys * t.value_width, 0.0f);
    double grad_logit = 0.0;
    for (int64_t first = 0; first < job.queries; first += kTile) {
      start_queries(first);
      t.for_each_tile([&] { first_pass(); });
      Floats terms{};
      for (int64_t q = 0; q < t.columns; q += kWidth) {
        const Floats sum = load<Floats>(total + q);
        const Floats factor = sum == 0.0f ? Floats{} : 1.0f / sum;
        store(mean + q, load<Floats>(mean + q) * factor);
        terms += load<Floats>(lost + q) * factor;
      }
      grad_logit += 0.5 * sum_of_lanes(terms);
      for (int64_t key = 0; key < job.keys; key += kTile) {
        if (const int64_t count = int64_t(counts[key / kTile])) second_pass(key, count);
      }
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
    fill(mean, kTile, 0.0f);
    fill(total, kTile, 0.0f);
    fill(lost, kTile, 0.0f);
    std::fill_n(+counts, job.keys / kTile + 1, 0.0f);
    const float* softmax = t.softmax();
    for (int64_t q = 0; q < t.columns; ++q) {
      t.largest[q] = q < t.query_count ? softmax[2 * q] : kInfinity;
      share[q] = q < t.query_count ? softmax[2 * q + 1] : 0.0f;
    }
    std::fill_n(+grad_queries_t, t.width * kTile, 0.0f);
  }

  void first_pass() {
    const int64_t keys = t.key_count, width = t.value_width, by_value = t.first_key * width;
    float *weights = weights_t + t.first_key * kTile, *slopes = slopes_t + t.first_key * kTile;
    const float scale = 1.0f / t.keep;
    multiply<0>({t.values + by_value, width, 1, upstream_t, kTile, slopes, kTile, keys,
                 job.value_width, t.columns, false});

    for (int64_t q = 0; q < t.columns; q += kWidth) {
      const Floats largest = load<Floats>(t.largest + q), own = load<Floats>(share + q);
      const int32_t* words = t.kept(q);
      const Integers bits = bits_of_queries(q);
      float* scores = t.scores_t;
      Floats sum{}, weight_sum{}, terms{};
      for (int64_t key = 0, i = q; key < keys; ++key, i += kTile) {
        const Floats weight = exp_of_negative(load<Floats>(scores + i) - largest) * own;
        const Floats kept = where_kept(words[key], bits, weight) * scale;
        const Floats slope = load<Floats>(slopes + i);
        terms += (weight - kept) * slope;
        sum += kept * slope, weight_sum += weight;
        store(scores + i, kept);
        store(weights + i, weight);
        store(slopes + i, kept * slope);
      }
      store(mean + q, load<Floats>(mean + q) + sum);
      store(total + q, load<Floats>(total + q) + weight_sum);
      store(lost + q, load<Floats>(lost + q) + terms);
    }

    multiply<kTile>({t.scores_t, kTile, 1, upstream, width, grad_values + by_value, width, keys,
                     t.query_count, width, true});
    counts[t.first_key / kTile] = float(keys);
  }

  void second_pass(int64_t first_key, int64_t keys) {
    const float *weights = weights_t + first_key * kTile, *slopes = slopes_t + first_key * kTile;
    const int64_t width = t.width, by_key = first_key * width, columns = t.columns;
    const float* centre = mean;
    float* by_scores = t.scores_t;
    for (int64_t row = 0; row < keys * kTile; row += kTile) {
      for (int64_t q = 0, i = row; q < columns; q += kWidth, i += kWidth) {
        store(by_scores + i,
              load<Floats>(slopes + i) - load<Floats>(weights + i) * load<Floats>(centre + q));
      }
    }
    multiply<kTile>({by_scores, kTile, 1, t.queries, width, grad_keys + by_key, width, keys,
                     t.query_count, width, true});
    multiply<1>({t.keys + by_key, 1, width, by_scores, kTile, grad_queries_t, kTile, job.width,
                 keys, columns, true});
    if (!job.grad_mask.data) return;

    transpose(by_scores, kTile, keys, columns, spare, kTile);
    const Rows gradient(job.grad_mask, t.batch, t.head);
    for (int64_t q = 0; q < t.query_count; ++q) {
      float* __restrict row = gradient.at<float>(t.first_query + q) + first_key;
      const float* __restrict own = spare + q * kTile;
      for (int64_t key = 0; key < keys; ++key) row[key] += own[key];
    }
  }

  const Attention& job;
  Tiles t;
  Scratch grad_keys, grad_values, grad_queries_t, upstream, upstream_t;
  Scratch share, mean;  // For each query: one over its sum, and its weights' mean gradient.
  Scratch total;        // Its weights' sum, which rounding may have moved from 1.
  Scratch lost;         // What the mask took from that mean. Half is the logit's gradient.
  Scratch weights_t, slopes_t, spare;
  Scratch counts;  // Of the keys that the first pass took from each tile.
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
