"""AgentService: what this daemon hosts."""

from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.v1 import agents_pb2 as pb
from perdure.wire import to_proto


class AgentService(Service):
    @rpc("view", confines=True)
    async def list_agents(self, request: pb.ListAgentsRequest, call: Call) -> pb.ListAgentsResponse:
        allowed = call.agents or self.agents.names
        usable = [it for it in self.agents.names if it in allowed and self.agents.serves(it, call.tenant)]
        agents = [to_proto(info, pb.Agent) for info in await self.agents.describe(usable, call.tenant)]
        return pb.ListAgentsResponse(
            agents=agents, models=list(self.agents.models), default_agent=self.default_agent(call)
        )
