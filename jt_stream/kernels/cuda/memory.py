"""Transfers between the host and a part of a Var on the card."""

TRANSFER = r"""
enum Job { ADDRESS, UPLOAD, DOWNLOAD, CLEAR };

// All are in the order of the default stream. A copy returns when the host's memory is free again.
void transfer(I job, void* var, I offset, I bytes, I host, float*) {
    char* const card = (char*)var + offset;
    cudaError_t error = cudaSuccess;
    if (job == ADDRESS) *(void**)host = card;
    if (job == UPLOAD) error = cudaMemcpy(card, (void*)host, bytes, cudaMemcpyHostToDevice);
    if (job == DOWNLOAD) error = cudaMemcpy((void*)host, card, bytes, cudaMemcpyDeviceToHost);
    if (job == CLEAR) error = cudaMemsetAsync(card, 0, bytes, 0);
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}
"""
