// Marks a function that is compiled for the CPU and, under nvcc, for the GPU.

#ifndef MOE_MATH_HOST_DEVICE_H_
#define MOE_MATH_HOST_DEVICE_H_

#ifdef __CUDACC__
#define MOE_HOST_DEVICE __host__ __device__
#else
#define MOE_HOST_DEVICE
#endif

#endif  // MOE_MATH_HOST_DEVICE_H_
