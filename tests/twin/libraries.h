// What the libraries' routines compute, in plain loops, after the settings and the epilogue of a real launch.
// They take the same arrays and sizes, and insist on the alignment that the settings promise.

template <class T> void check_aligned(int alignment, T count) {
  if (count % alignment) __builtin_trap();
}

#ifdef MS_NORM
extern "C" void run(A** arrays, const long long* sizes) {
  const A *x = arrays[0], *weight = arrays[1], *bias = arrays[3];
  const long long n = sizes[1];
  const double epsilon = is_centred ? 1e-5 : *(const float*)&sizes[2];
  for (long long row = 0; row < sizes[0] * n; row += n) {
    double mean = 0, squares = 0;
    for (int j = 0; j < n && is_centred; ++j) mean += x[row + j] / double(n);
    for (int j = 0; j < n; ++j) squares += (x[row + j] - mean) * (x[row + j] - mean) / n;
    for (int j = 0; j < n; ++j)
      arrays[2][row + j] = (x[row + j] - mean) / __builtin_sqrt(squares + epsilon) * weight[j] + (is_centred ? float(bias[j]) : 0);
  }
}
#else
struct Arrays {
  A* a;
  B* b;
  Result *result, *vector, *matrix;
  A* scales;

  void store(long long at, long long column, double sum) {
    result[at] = epilogue(sum, has_vector ? Sum(vector[column]) : 0, has_matrix ? Sum(matrix[at]) : 0);
  }
};
#endif

#if defined MS_GEMM || defined MS_HOPPER_GEMM
template <class T> double element(const T* array, long long at) { return array[at]; }
inline double element(const cutlass::int4b_t* array, long long at) { return (signed char)(array[at / 2].pair << (at % 2 ? 0 : 4)) >> 4; }

extern "C" void run(Arrays* arrays, const long long* sizes) {
  struct Sizes { long long batch, m, n, k, a, a_batch, b, b_batch, result, result_batch, unused, group; };
  const Sizes& s = *(const Sizes*)sizes;
#ifdef MS_HOPPER_GEMM
  constexpr int operand_alignment = 16 / sizeof(A), result_alignment = 16 / sizeof(Result);
#else
  constexpr bool has_scales = false;
#endif
  for (long long count : (long long[]){s.a, s.a_batch, s.b, s.b_batch, a_along_k ? s.k : s.m, b_along_k ? s.k : s.n})
    check_aligned(operand_alignment, count);
  for (long long count : (long long[]){s.n, s.result, s.result_batch}) check_aligned(result_alignment, count);
  for (long long l = 0; l < s.batch; ++l)
    for (long long i = 0; i < s.m; ++i)
      for (long long j = 0; j < s.n; ++j) {
        double sum = 0;
        for (long long k = 0; k < s.k; ++k) {
          double b = element(arrays->b, l * s.b_batch + (b_along_k ? j * s.b + k : k * s.b + j));
          if (has_scales) b = A(b * arrays->scales[k / s.group * s.n + j]);
          sum += element(arrays->a, l * s.a_batch + (a_along_k ? i * s.a + k : k * s.a + i)) * b;
        }
        arrays->store(l * s.result_batch + i * s.result + j, j, sum);
      }
}
#endif

#ifdef MS_CONV
extern "C" void run(Arrays* arrays, const long long* sizes) {
  struct Side { long long x, w, y, stride, dilation, padding; };
  struct Sizes { long long n, c, k; Side down, across; };
  const auto [images, channels, filters, down, across] = *(const Sizes*)sizes;
  const long long counts[] = {images * down.x * across.x * channels, filters * down.w * across.w * channels,
                              images * down.y * across.y * filters};
  const long long columns = direction == 2 ? filters : channels;
  check_aligned(operand_alignment, channels), check_aligned(result_alignment, columns);
  double* sums = new double[counts[direction]]();
  for (long long y = 0; y < counts[2]; ++y)
    for (long long w = y % filters * counts[1] / filters, end = w + counts[1] / filters; w < end; ++w) {
      const long long pixel = y / filters, tap = w / channels;
      const long long row = pixel / across.y % down.y * down.stride + tap / across.w % down.w * down.dilation - down.padding;
      const long long column = pixel % across.y * across.stride + tap % across.w * across.dilation - across.padding;
      const long long x = ((pixel / across.y / down.y * down.x + row) * across.x + column) * channels + w % channels;
      if (row < 0 || row >= down.x || column < 0 || column >= across.x) continue;
      const long long at[] = {x, w, y};
      sums[at[direction]] += double(arrays->a[direction == 2 ? x : y]) * arrays->b[direction == 1 ? x : w];
    }
  for (long long at = 0; at < counts[direction]; ++at) arrays->store(at, at % columns, sums[at]);
  delete[] sums;
}
#endif
