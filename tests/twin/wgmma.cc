// The twin's wgmma: asynchronous products of a warpgroup.
#include "machine.h"

namespace {

MS_HOT float decoded(ms::Element element, const unsigned char* bytes) {
  if (element == ms::kFloat16) return ms_from_float16(bytes[0] | bytes[1] << 8);
  if (element == ms::kBfloat16) return ms_from_bfloat16(bytes[0] | bytes[1] << 8);
  if (element == ms::kFloat8) return ms_from_float8_e4m3fn(*bytes);
  return element == ms::kE5M2 ? ms_from_float8_e5m2(*bytes) : element == ms::kInt8 ? (signed char)*bytes : *bytes;
}

// The 32 bytes along k at place i of a wgmma operand, where i runs along M for A and along N for B.
template <class Sum, int Depth> void read_row(const ms::Matrix& matrix, int i, Sum (&row)[Depth]) {
  auto field = [&](int bit) { return int(matrix.descriptor >> bit & 0x3fff) << 4; };
  constexpr int size = 32 / Depth;
  const int start = field(0), leading = field(16), stride = field(32), width = 256 >> (matrix.descriptor >> 62 & 3);
  const int first = start + (matrix.transposed ? i * 2 / width * leading + i * 2 % width : i / 8 * stride + i % 8 * width);
  const int together = matrix.transposed ? 1 : 16 / size;  // a swizzle keeps 16 bytes whole
  for (int k = 0; k < Depth; k += together) {
    const int address = first + (matrix.transposed ? k / 8 * stride + k % 8 * width : k * size);
    const auto* bytes = (unsigned char*)ms::shared_bytes(swizzled(address, width), together * size);
    for (int n = 0; n < together; ++n) row[k + n] = decoded(matrix.element, bytes + n * size);
  }
}

template <class Sum, int Depth> void multiply(const ms::Product& p, int thread) {
  Sum a[2][Depth], b[Depth];
  for (int half = 0; half < 2; ++half)
    if (p.a.descriptor) read_row(p.a, thread / 32 * 16 + thread % 32 / 4 + half * 8, a[half]);
    else std::copy_n(p.rows[half], 16, a[half]);
  for (int column = 0; column < p.n / 4; ++column) {
    read_row(p.b, column / 2 * 8 + thread % 4 * 2 + column % 2, b);
    for (int half = 0; half < 2; ++half) {
      Sum& sum = ((Sum*)p.d)[column / 2 * 4 + half * 2 + column % 2];
      sum = std::inner_product(b, b + Depth, a[half], sum);
    }
  }
}

// Its sums are cut to 14 bits.
void multiply_float8(const ms::Product& p, int thread) {
  multiply<float, 32>(p, thread);
  for (int n = 0; n < p.n / 2; ++n) ((unsigned*)p.d)[n] &= ~0x3ffu;
}

}  // namespace

namespace ms {

long long describe_matrix(const void* corner, int leading_bytes, int stride_bytes, int swizzle_bytes) {
  const unsigned long long mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
  if (std::max(leading_bytes, stride_bytes) >> 18) fail("a matrix descriptor's offset does not fit its field");
  return ((const char*)corner - shared_memory()) / 16 | leading_bytes / 16 << 16 | stride_bytes / 16ULL << 32 | mode << 62;
}

void wgmma_fence() { self().fenced = true; }

// When copies are early, products are late: then a slot that is released too soon is overwritten first.
void start_product(Product product) {
  if (!self().fenced) fail("wgmma is issued without wgmma.fence");
  if (self().needs_proxy_fence) fail("wgmma reads what threads wrote, without a proxy fence");
  const auto operation = [product, thread = threadIdx.x % 128] {
    if (!product.adds) memset(product.d, 0, product.n / 2 * sizeof(float));
    if (product.a.element >= kFloat8) return multiply_float8(product, thread);
    product.a.element < kUint8 ? multiply<float, 16>(product, thread) : multiply<int, 32>(product, thread);
  };
  run.late_copies ? operation() : self().products.open.push_back(operation);
}

// A row is spread over four threads, as one of two accumulators side by side would be.
void start_from_registers(Product product, const unsigned short* halves) {
  Offer own;
  for (int n = 0; n < 8; ++n) own.a[n] = product.a.element == kBfloat16 ? ms_from_bfloat16(halves[n]) : ms_from_float16(halves[n]);
  const Offer* row = pool(own) + threadIdx.x % kWarp / 4 * 4;
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < 16; ++k) product.rows[half][k] = row[k % 8 / 2].a[k / 8 * 4 + half * 2 + k % 2];
  start_product(product);
  std::array<unsigned short, 8> given;
  memcpy(given.data(), halves, sizeof given);
  self().products.open.push_back([=] {
    if (memcmp(given.data(), halves, sizeof given)) fail("the registers of a wgmma's operand change while it runs");
  });
}
void wgmma_commit() { self().products.commit(), warp_barrier(); }  // it is .sync.aligned

void wait_for_products(int pending) {
  let_others_get_ahead();
  self().products.finish(pending);
  meet(block().warps[threadIdx.x / kWarp], kWarp);
}

}  // namespace ms
