"""Every name that `perdure.client` exports."""

from .choices import Choices as Choices, choices_for as choices_for
from .client import Client as Client
from .commands import Arguments as Arguments, IfBusy as IfBusy, Until as Until
from .conversation import Conversation as Conversation
from .desk.batches import Answered as Answered, answer_each as answer_each
from .desk.decisions import (
    Decision as Decision,
    RecordedEscalation as RecordedEscalation,
    RecordedVote as RecordedVote,
)
from .desk.exports import export_decisions as export_decisions
from .errors import (
    ClientError as ClientError,
    LostEventsError as LostEventsError,
    RefusedError as RefusedError,
    TooManyAttemptsError as TooManyAttemptsError,
    UnauthenticatedError as UnauthenticatedError,
    UnreachableError as UnreachableError,
)
from .executors.calls import (
    ClientCall as ClientCall,
    Pool as Pool,
    PoolTool as PoolTool,
    PoolWorker as PoolWorker,
)
from .executors.worker import Worker as Worker
from .file_calls import File as File, FileList as FileList
from .invisible import reveal as reveal
from .records import (
    AgentInfo as AgentInfo,
    Catalog as Catalog,
    ClosedRequest as ClosedRequest,
    CommandResult as CommandResult,
    Completion as Completion,
    ErasedUser as ErasedUser,
    Erasure as Erasure,
    Fork as Fork,
    InboxChange as InboxChange,
    Inputs as Inputs,
    Issuer as Issuer,
    LogPage as LogPage,
    NewToken as NewToken,
    Page as Page,
    PendingRequest as PendingRequest,
    Receipt as Receipt,
    Rewind as Rewind,
    RunResult as RunResult,
    SentInput as SentInput,
    Session as Session,
    SessionChanges as SessionChanges,
    SessionState as SessionState,
    SessionWait as SessionWait,
    SignIn as SignIn,
    SignInAttempt as SignInAttempt,
    StartedTask as StartedTask,
    Task as Task,
    TaskUpdate as TaskUpdate,
    Token as Token,
    Waiting as Waiting,
)
from .schedule_calls import Firing as Firing, Overlap as Overlap, Schedule as Schedule
from .streams import EventStream as EventStream, OnNested as OnNested
from .sync import SyncClient as SyncClient
from .transcript import Transcript as Transcript
from .usage_calls import Rating as Rating, UsageReport as UsageReport, UsageRow as UsageRow
