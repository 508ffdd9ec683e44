/* The arithmetic in one precision. Included twice, with REAL and NAME defined for fp32 and fp64.

   Each operation is rounded on its own, in the order of with_torch.py, so both give the same bits.
   The loops are plain so that the compiler can vectorise them. */

/* One block's running sums. A mean has only the total. */
typedef struct {
    REAL total[BLOCK], plus[BLOCK], minus[BLOCK], plus_weight[BLOCK], minus_weight[BLOCK];
} NAME(Sums);

/* Runs `statement` for each i, with `value` as element `at + i` of an array of any kind. */
#define FOR_EACH_VALUE(array, statement)                                               \
    const void *data = (array).data;                                                   \
    switch ((array).kind) {                                                            \
    case FP16: {                                                                       \
        _Alignas(64) float widened[BLOCK];                                             \
        widen_fp16((const uint16_t *)data + at, widened, count, avx2);                 \
        FOR_EACH(widened[i], statement) break;                                         \
    }                                                                                  \
    case BF16: FOR_EACH(from_bf16(((const uint16_t *)data + at)[i]), statement) break; \
    case FP32: FOR_EACH(((const float *)data + at)[i], statement) break;               \
    default: FOR_EACH(((const double *)data + at)[i], statement) break;                \
    }
#define FOR_EACH(element, statement)  \
    for (int i = 0; i < count; i++) { \
        REAL value = (REAL)(element); \
        statement;                    \
    }

INLINE void NAME(load)(Array array, ptrdiff_t at, int count, REAL *restrict values, bool avx2) {
    FOR_EACH_VALUE(array, values[i] = value)
}

INLINE bool NAME(are_within)(const REAL *values, int count, REAL largest) {
    MASK found = 0;
    for (int i = 0; i < count; i++) found |= ABS(values[i]) <= largest ? 0 : -1;
    return !found;
}

/* Rounds a block into the result. Returns false if a value is not finite or does not fit. */
INLINE bool NAME(store)(Array result, ptrdiff_t at, int count, const REAL *values, bool avx2) {
    if (!NAME(are_within)(values, count, (REAL)LARGEST[result.kind])) return false;
    if (result.kind == FP64) {
        for (int i = 0; i < count; i++) ((double *)result.data)[at + i] = values[i];
    } else if (result.kind == FP32) {
        for (int i = 0; i < count; i++) ((float *)result.data)[at + i] = (float)values[i];
    } else {
        _Alignas(64) float narrow[BLOCK];
        uint16_t *halves = (uint16_t *)result.data + at;
        for (int i = 0; i < count; i++) narrow[i] = FOR_16_BITS(values[i]);
        if (result.kind == FP16) narrow_to_fp16(narrow, halves, count, avx2);
        else for (int i = 0; i < count; i++) halves[i] = to_bf16(narrow[i]);
    }
    return true;
}

INLINE bool NAME(mean)(const Call *call, ptrdiff_t at, int count, NAME(Sums) *sums, bool avx2) {
    _Alignas(64) REAL total[BLOCK];
    /* Only -0 leaves whatever is added to it as it is. */
    for (int i = 0; i < count; i++) total[i] = call->is_first ? (REAL)-0.0 : sums->total[i];
    for (int n = 0; n < call->term_count; n++) {
        const Term *term = &call->terms[n];
        REAL weight = (REAL)term->weight;
        FOR_EACH_VALUE(term->input, total[i] += value * weight)
    }
    if (!call->result.data) {
        memcpy(sums->total, total, count * sizeof *total);
        return true;
    }
    REAL divisor = (REAL)call->divisor;
    for (int i = 0; i < count; i++) total[i] /= divisor;
    return NAME(store)(call->result, at, count, total, avx2);
}

/* Drops differences by multiplying with 0, which lets a NaN or an infinity reach the check. */
INLINE void NAME(thin)(const Term *term, int64_t index, int count, REAL *restrict differences) {
    if (term->thinning == CUTOFF) {
        REAL magnitude = (REAL)term->magnitude;
        int64_t before_end = term->limit - index;
        int split = before_end < 0 ? 0 : before_end > count ? count : (int)before_end;
        for (int i = 0; i < count; i++) {
            REAL size = ABS(differences[i]);
            differences[i] *= (size > magnitude) | ((size == magnitude) & (i < split)) ? 1 : 0;
        }
    } else if (term->thinning == DRAW) {
        uint32_t first = (uint32_t)index * DRAW_STEP + term->key;
        int32_t bound = (int32_t)term->limit;
        for (int i = 0; i < count; i++) {
            uint32_t hash = first + (uint32_t)i * DRAW_STEP;
            hash = (hash ^ hash >> 16) * DRAW_MIXERS[0];
            hash = (hash ^ hash >> 15) * DRAW_MIXERS[1];
            differences[i] *= (REAL)((int32_t)hash < bound);
        }
    }
}

/* Adds a term to the sum of its sign, and its weight to that sign's. */
INLINE void NAME(tally)(NAME(Sums) *restrict sums, const REAL *restrict terms, int count, REAL weight) {
    for (int i = 0; i < count; i++) {
        sums->plus[i] += terms[i] > 0 ? terms[i] : 0;
        sums->minus[i] += terms[i] < 0 ? terms[i] : 0;
        sums->plus_weight[i] += terms[i] > 0 ? weight : 0;
        sums->minus_weight[i] += terms[i] < 0 ? weight : 0;
    }
}

/* Replaces the total by the sum, or the mean, of the terms that have its sign. */
INLINE void NAME(elect)(const Call *call, NAME(Sums) *restrict sums, int count) {
    REAL least = (REAL)call->divisor;
    bool divides = call->divides;
    for (int i = 0; i < count; i++) {
        REAL is_plus = sums->total[i] >= 0 ? 1 : 0, is_minus = 1 - is_plus;
        REAL elected = sums->plus[i] * is_plus + sums->minus[i] * is_minus;
        REAL weight = sums->plus_weight[i] * is_plus + sums->minus_weight[i] * is_minus;
        sums->total[i] = divides ? elected / (weight < least ? least : weight) : elected;
    }
}

INLINE bool NAME(merge)(const Call *call, ptrdiff_t at, int count, NAME(Sums) *sums, bool avx2) {
    _Alignas(64) REAL base[BLOCK], terms[BLOCK];
    NAME(load)(call->base, at, count, base, avx2);
    if (call->is_first) memset(sums, 0, call->elects ? sizeof *sums : sizeof sums->total);
    for (int n = 0; n < call->term_count; n++) {
        const Term *term = &call->terms[n];
        REAL weight = (REAL)term->weight;
        FOR_EACH_VALUE(term->input, terms[i] = value - base[i])
        NAME(thin)(term, call->start + at, count, terms);
        for (int i = 0; i < count; i++) {
            terms[i] *= weight;
            sums->total[i] += terms[i];
        }
        if (call->elects) NAME(tally)(sums, terms, count, weight);
    }
    if (!call->result.data) return true;
    if (call->elects) {
        if (!NAME(are_within)(sums->total, count, REAL_MAX)) return false;
        NAME(elect)(call, sums, count);
    }
    /* Adding 0 makes every zero +0, and taking that from the base keeps even a -0 there. */
    REAL base_factor = (REAL)call->base_factor, minus_scale = (REAL)-call->scale;
    for (int i = 0; i < count; i++)
        terms[i] = base[i] * base_factor - (sums->total[i] * minus_scale + 0);
    return NAME(store)(call->result, at, count, terms, avx2);
}

INLINE bool NAME(combine_block)(const Call *call, ptrdiff_t at, int count, NAME(Sums) *sums,
                                bool avx2) {
    return call->base.data ? NAME(merge)(call, at, count, sums, avx2)
                           : NAME(mean)(call, at, count, sums, avx2);
}

INLINE bool NAME(combine)(const Call *call, bool avx2) {
    _Alignas(64) NAME(Sums) local;
    size_t carried_size = call->elects ? sizeof local : sizeof local.total;
    for (ptrdiff_t at = 0; at < call->count; at += BLOCK) {
        int count = call->count - at < BLOCK ? (int)(call->count - at) : BLOCK;
        NAME(Sums) *sums = &local;
        if (call->carried) sums = (void *)((char *)call->carried + at / BLOCK * carried_size);
        /* With a constant count, the compiler unrolls the loops. */
        bool is_done = count == BLOCK ? NAME(combine_block)(call, at, BLOCK, sums, avx2)
                                      : NAME(combine_block)(call, at, count, sums, avx2);
        if (!is_done) return false;
    }
    return true;
}

INLINE void NAME(widen)(Array array, ptrdiff_t length, REAL *values, bool avx2) {
    for (ptrdiff_t at = 0; at < length; at += BLOCK)
        NAME(load)(array, at, length - at < BLOCK ? (int)(length - at) : BLOCK, values + at, avx2);
}

/* The bits of a block's |input - base|, which sort as the magnitudes do. NaN counts as 0, and
   infinity as the largest number. */
INLINE void NAME(magnitudes)(const Scan *scan, ptrdiff_t at, int count, MASK *bits, bool avx2) {
    _Alignas(64) REAL values[BLOCK];
    NAME(load)(scan->base, at, count, values, avx2);
    FOR_EACH_VALUE(scan->input, values[i] = ABS(value - values[i]))
    for (int i = 0; i < count; i++)
        values[i] = values[i] <= REAL_MAX ? values[i] : values[i] > 0 ? REAL_MAX : 0;
    memcpy(bits, values, count * sizeof *bits);
}

/* Counts a block's magnitudes by bin, or else lists those in the chosen bin. */
INLINE void NAME(scan_block)(Scan *scan, ptrdiff_t at, int count, bool avx2) {
    _Alignas(64) MASK bits[BLOCK], bins[BLOCK];
    NAME(magnitudes)(scan, at, count, bits, avx2);
    int shift = scan->shift;
    for (int i = 0; i < count; i++) bins[i] = bits[i] >> shift;
    if (scan->counts) {
        int64_t *counts = scan->counts;
        for (int i = 0; i < count; i++) counts[bins[i]]++;
        return;
    }
    /* Few match, so they are gathered as a bit for each element, without a branch. */
    _Alignas(64) uint8_t matches[BLOCK] = {0};
    MASK chosen = (MASK)scan->chosen;
    for (int i = 0; i < count; i++) matches[i] = bins[i] == chosen;
    uint64_t left = 0;
    for (int i = 0; i < BLOCK; i += 8) {
        uint64_t eight;
        memcpy(&eight, matches + i, 8);
        left |= (eight * 0x0102040810204080 >> 56) << i; /* each byte's lowest bit, side by side */
    }
    for (; left; left &= left - 1) {
        int i = __builtin_ctzll(left);
        scan->indexes[scan->found] = at + i;
        ((MASK *)scan->bits)[scan->found++] = bits[i];
    }
}

INLINE void NAME(scan)(Scan *scan, bool avx2) {
    ptrdiff_t at = 0;
    for (; at + BLOCK <= scan->count; at += BLOCK) NAME(scan_block)(scan, at, BLOCK, avx2);
    NAME(scan_block)(scan, at, (int)(scan->count - at), avx2);
}

#undef FOR_EACH_VALUE
#undef FOR_EACH
#undef REAL
#undef REAL_MAX
#undef MASK
#undef ABS
#undef FOR_16_BITS
#undef NAME
