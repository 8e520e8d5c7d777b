"""Max pooling of an NHWC image. `avg_pool2d` takes the same keys."""

from common import options, random_inputs, report

import metasched as ms

pooling = ms.workload("max_pool2d", n=1, h=112, w=112, c=64, kernel=2)
kernel = ms.tune(pooling, options.target, options.seconds)
(image,) = random_inputs(pooling)
report(kernel, kernel(image), image.reshape(1, 56, 2, 56, 2, 64).max((2, 4)))
