// A kernel's loops ask for the threads that it has scratch memory for. They get no more than the caller allows.
static _Thread_local int ms_most_threads __attribute__((unused));

#ifdef _OPENMP
int omp_get_max_threads(void);
static inline int ms_fewer(int a, int b) { return a < b ? a : b; }
__attribute__((weak)) int ms_openmp_limit(void) { return omp_get_max_threads(); }
#define num_threads(count) num_threads(ms_fewer(ms_fewer(count, ms_most_threads), omp_get_max_threads()))
#else
__attribute__((weak)) int ms_openmp_limit(void) { return 1; }
#endif

