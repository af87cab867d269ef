// Between XLA's arrays, which hold one row after another, and vectors, which hold one cell of each row.

template <class T> struct Cells {
  typedef T Stored;
  template <class V> INLINE V from_stored(V x) { return x; }
};

template <> struct Cells<bool> {  // 1 becomes a mask, and a mask 1
  typedef signed char Stored;
  INLINE I from_stored(I x) { return -x; }
};

template <class V, class T> OUTLINE V gather(const T* array, long size, const Group& group, I address) {
  V x;
  EACH_LANE(l) x[l] = array[group.rows[l] * size + address[l]];
  return Cells<T>::from_stored(x);
}

template <class V, class T> OUTLINE void scatter(T* array, long size, const Group& group, I address, V x) {
  x = Cells<T>::from_stored(x);
  EACH_LANE(l) array[group.rows[l] * size + address[l]] = x[l];
}

#if WIDTH == 16
#define ZIP(k) k, k + 16, k + 1, k + 17, k + 2, k + 18, k + 3, k + 19, k + 4, k + 20, k + 5, k + 21, k + 6, k + 22, k + 7, k + 23
#elif WIDTH == 8
#define ZIP(k) k, k + 8, k + 1, k + 9, k + 2, k + 10, k + 3, k + 11
#else
#define ZIP(k) k, k + 4, k + 1, k + 5
#endif

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, I{__VA_ARGS__})
#endif

// Interleaving the two halves of a square, once for each bit of its width, transposes it.
OUTLINE void transpose(const I* from, I* to) {
  I square[WIDTH], next[WIDTH];
  EACH_LANE(l) square[l] = from[l];
  UNROLL for (int done = 1; done < WIDTH; done *= 2) {
    UNROLL for (int k = 0; k < WIDTH / 2; k++) {
      next[2 * k] = SHUFFLE(square[k], square[k + WIDTH / 2], ZIP(0));
      next[2 * k + 1] = SHUFFLE(square[k], square[k + WIDTH / 2], ZIP(WIDTH / 2));
    }
    EACH_LANE(l) square[l] = next[l];
  }
  EACH_LANE(l) to[l] = square[l];
}

// In squares, of which the last overlaps the one before it.
template <class V, class T> OUTLINE void copy_in(const T* array, long size, const Group& group, V* cells) {
  typedef typename Cells<T>::Stored Line __attribute__((vector_size(sizeof(T) * WIDTH)));
  if (size < WIDTH) {
    for (int k = 0; k < size; k++) cells[k] = gather<V>(array, size, group, I{} + k);
    return;
  }
  for (long next = 0; next < size; next += WIDTH) {
    const long first = min_(next, size - WIDTH);
    V square[WIDTH];
    EACH_LANE(l) {
      Line line;
      __builtin_memcpy(&line, array + group.rows[l] * size + first, sizeof line);
      square[l] = Cells<T>::from_stored(__builtin_convertvector(line, V));
    }
    transpose((I*)square, (I*)cells + first);
  }
}

template <class V, class T> OUTLINE void copy_out(T* array, long size, const Group& group, const V* cells) {
  typedef typename Cells<T>::Stored Line __attribute__((vector_size(sizeof(T) * WIDTH)));
  if (size < WIDTH) {
    for (int k = 0; k < size; k++) scatter(array, size, group, I{} + k, cells[k]);
    return;
  }
  for (long next = 0; next < size; next += WIDTH) {
    const long first = min_(next, size - WIDTH);
    V square[WIDTH];
    transpose((I*)cells + first, (I*)square);
    EACH_LANE(l) {
      const Line line = __builtin_convertvector(Cells<T>::from_stored(square[l]), Line);
      __builtin_memcpy(array + group.rows[l] * size + first, &line, sizeof line);
    }
  }
}
