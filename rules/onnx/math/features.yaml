# Feature extraction from numbers.
converters:
  - op: TfIdfVectorizer
    let:
      rows: X if rank(X) == 2 else unsqueezed(X, 0)
      width: max(ngram_indexes) + 1
      ends: "[*ngram_counts[1:], len(pool_int64s)]"
      listed(n): (ends[n - 1] - ngram_counts[n - 1]) // n
      lengths: "[n for n in range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1) if listed(n)]"
      # How often each listed n-gram occurs in each row, with `gap` items from one of its parts to the next.
      found(n, gap):
        let:
          grams: RESHAPE(like(pool_int64s[ngram_counts[n - 1]:ends[n - 1]], X), [-1, n])
          starts: unsqueezed(iota(max(shape(rows)[1] - (n - 1) * gap, 0)), 1)
          windows: unsqueezed(GATHER(rows, starts + range(0, n * gap, gap), axis=1), 2)
        emit: SUM(tensor(REDUCE_ALL(windows == grams, [3]), 'f32'), [1])
      totals(n): fold(ADD, found(n, 1), [found(n, gap) for gap in range(2, max_skip_count + 2) if n > 1])
      places: |
        [ngram_indexes[sum([listed(m) for m in range(1, n)]) + i] for n in lengths for i in range(listed(n))]
      counts: |
        swapped_last(UNSORTED_SEGMENT_SUM(swapped_last(joined([totals(n) for n in lengths], 1)), places, width))
      presence: MINIMUM(counts, 1) if mode == 'IDF' else counts
      scores: presence * weights if weights and mode != 'TF' else presence
    when: [pool_int64s, not pool_strings, lengths, "mode in ['TF', 'IDF', 'TFIDF']"]
    emit: RESHAPE(scores, [*shape(X)[:-1], width])
    examples:
      - X: i32[n=2, 9] in 1..3
        mode: TF
        min_gram_length: 1
        max_gram_length: 2
        max_skip_count: 1
        ngram_counts: [0, 2]
        ngram_indexes: [3, 1, 0, 2]
        pool_int64s: [1, 3, 1, 2, 3, 3]
      - X: i64[9] in 1..3
        mode: IDF
        min_gram_length: 2
        max_gram_length: 2
        max_skip_count: 0
        ngram_counts: [0, 1]
        ngram_indexes: [2, 1, 0]
        pool_int64s: [1, 1, 2, 3, 3]
        weights: [0.5, 2, 3]
