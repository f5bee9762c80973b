// Resizes RGB pictures along one axis. Its filters and rounding are those that Pillow uses.

// As PASS in resize.py. Steps are in bytes, and negative where a picture is mirrored.
struct Pass {
    const unsigned char* source;
    unsigned char* target;
    long long source_step, source_line, target_step, target_line;
    long long source_length, target_length, lines, is_cubic;
    double start, scale;
};

__device__ float weight(float distance, bool is_cubic) {
    float x = fabsf(distance);
    if (!is_cubic) return fmaxf(1.f - x, 0.f);
    if (x < 1.f) return (1.5f * x - 2.5f) * x * x + 1.f;
    return x < 2.f ? ((2.5f - .5f * x) * x - 4.f) * x + 2.f : 0.f;
}

extern "C" __global__ void resize(const Pass* passes) {
    const Pass pass = passes[blockIdx.y];
    const int length = pass.target_length, lines = pass.lines;
    const float stretch = fmax(pass.scale, 1.), reach = stretch * (pass.is_cubic ? 2 : 1);
    for (int n = blockIdx.x * blockDim.x + threadIdx.x; n < length * lines; n += gridDim.x * blockDim.x) {
        // Neighbouring threads write neighbouring pixels.
        const bool is_along_rows = pass.target_step < pass.target_line;
        const int place = is_along_rows ? n % length : n / lines;
        const int line = is_along_rows ? n / length : n % lines;
        const double centre = pass.start + (place + .5) * pass.scale;
        const int first = max((int)(centre - reach + .5), 0);
        const int count = min((int)(centre + reach + .5), (int)pass.source_length) - first;
        const float offset = first + .5 - centre;

        const unsigned char* pixel = pass.source + line * pass.source_line + first * pass.source_step;
        float sums[3] = {}, total = 0;
        for (int tap = 0; tap < count; tap++, pixel += pass.source_step) {
            const float share = weight((offset + tap) / stretch, pass.is_cubic);
            for (int channel = 0; channel < 3; channel++) sums[channel] += share * pixel[channel];
            total += share;
        }
        unsigned char* result = pass.target + line * pass.target_line + place * pass.target_step;
        for (int channel = 0; channel < 3; channel++)
            result[channel] = fminf(fmaxf(sums[channel] / total + .5f, 0.f), 255.f);
    }
}
