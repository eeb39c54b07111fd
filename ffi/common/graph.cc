#include "common/graph.h"

#include "common/error.h"

namespace jax_cudnn {

Graph::Graph(Device& device, const std::function<void(cudaStream_t)>& work) {
  const cudaStream_t stream = device.RecordingStream();
  Owner<cudaGraph_t, cudaGraphDestroy> graph;
  device.Cudnn(stream);
  JC_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  try {
    work(stream);
  } catch (...) {
    cudaStreamEndCapture(stream, graph.Receive());
    cudaGetLastError();
    throw;
  }
  JC_CHECK(cudaStreamEndCapture(stream, graph.Receive()));
  JC_CHECK(cudaGraphGetNodes(graph, nullptr, &nodes_));
  JC_CHECK(cudaGraphInstantiate(executable_.Receive(), graph));
}

void Graph::Launch(cudaStream_t stream) const { JC_CHECK(cudaGraphLaunch(executable_, stream)); }

}  // namespace jax_cudnn
