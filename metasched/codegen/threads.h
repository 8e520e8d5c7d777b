// A kernel's loops ask for the threads that it has scratch memory for. They get no more than the caller allows.
__attribute__((weak)) int ms_most_threads = __INT_MAX__;

#ifdef _OPENMP
int omp_get_max_threads(void);
static inline int ms_fewer(int a, int b) { return a < b ? a : b; }
__attribute__((weak)) int ms_threads(void) { return ms_fewer(omp_get_max_threads(), ms_most_threads); }
#define num_threads(count) num_threads(ms_fewer(count, ms_threads()))
#else
__attribute__((weak)) int ms_threads(void) { return 1; }
#endif

