"""AgentService: what this daemon hosts."""

from perdure.server.agents.registry import serves
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.v1 import agents_pb2 as pb
from perdure.wire import to_proto


class AgentService(Service):
    @rpc("view", confines=True)
    async def list_agents(self, request: pb.ListAgentsRequest, call: Call) -> pb.ListAgentsResponse:
        usable = [name for name in self.agents.names if serves(self.agents, name, call.tenant)]
        usable = [name for name in usable if name in (call.agents or usable)]
        agents = [to_proto(info, pb.Agent) for info in await self.agents.describe(usable, call.tenant)]
        return pb.ListAgentsResponse(
            agents=agents, models=list(self.agents.models), default_agent=self.default_agent(call)
        )
