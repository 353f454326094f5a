# Serves the envs of one Julia file to steadyrl: julia serve.jl FILE.jl. It needs only the standard library.
# docs/simulators.md says what the file defines, and docs/protocol.md describes the messages.
module SteadyRL

Base.Experimental.@optlevel 0  # this module only passes data on, and starts sooner unoptimised

using Random, Sockets

export Box, Discrete, MultiDiscrete

const VERSION = 0x0001
const ELEMENTS = Dict('?' => Bool, 'B' => UInt8, 'i' => Int32, 'q' => Int64, 'f' => Float32, 'd' => Float64)
const CODES = IdDict{Type,Char}(type => code for (code, type) in ELEMENTS)

"An array as it travels: in row-major order."
struct Wire{T}
    shape::Vector{Int}
    data::Vector{T}
end

"Numbers from `low` to `high`, which are arrays, or numbers followed by a size."
struct Box{A<:Array}
    low::A
    high::A
    function Box(low, high, size=Base.size(low .+ high); type=Float64)
        filled(bound) = Array{type}(undef, (isempty(size) ? 1 : size)...) .= bound
        new{typeof(filled(low))}(filled(low), filled(high))
    end
end

"One of 1:n."
struct Discrete
    n::Int
end

"A vector whose element i is one of 1:n[i]."
struct MultiDiscrete
    n::Vector{Int}
end

row_major(array) = ndims(array) < 2 ? vec(array) : vec(permutedims(array, ndims(array):-1:1))
column_major(data, shape) = length(shape) < 2 ? data : permutedims(reshape(data, reverse(shape)), length(shape):-1:1)
Wire(array::Array) = Wire(collect(Int, size(array)), row_major(array))

encode_text(io::IOBuffer, text::String) = (write(io, 's'); write(io, UInt32(sizeof(text))); write(io, text))

function encode_array(io::IOBuffer, array::Wire{T}) where {T}
    write(io, UInt8['a', CODES[T], length(array.shape)])
    write(io, Vector{UInt32}(array.shape))
    write(io, array.data)
end

function encode(io::IOBuffer, @nospecialize(value))
    if value isa Wire
        encode_array(io, value)
    elseif value isa Union{AbstractString,Symbol}
        encode_text(io, String(value)::String)
    elseif value isa Union{AbstractDict,NamedTuple}
        write(io, 'm', UInt32(length(value)))
        for (key, inner) in pairs(value)
            encode_text(io, string(key)::String)
            encode(io, inner)
        end
    elseif value isa Vector
        write(io, 'l', UInt32(length(value)))
        for inner in value
            encode(io, inner)
        end
    elseif value isa Bool
        write(io, value ? 'T' : 'F')
    elseif value isa Integer
        write(io, 'q', Int64(value))
    elseif value isa Real
        write(io, 'd', Float64(value))
    else
        write(io, 'N')
    end
    nothing
end

function decode(io::IOBuffer)::Any
    tag = Char(read(io, UInt8))
    tag == 'N' && return nothing
    tag in "TF" && return tag == 'T'
    tag == 'q' && return read(io, Int64)
    tag == 'd' && return read(io, Float64)
    if tag == 'a'
        type = ELEMENTS[Char(read(io, UInt8))]
        shape = Int[read(io, UInt32) for _ in 1:read(io, UInt8)]
        return Wire(shape, read!(io, Vector{type}(undef, prod(shape))))
    end
    count = read(io, UInt32)
    tag == 's' && return String(read(io, count))
    tag == 'l' && return Any[decode(io) for _ in 1:count]
    found = Dict{String,Any}()
    for _ in 1:count
        key = decode(io)
        found[key] = decode(io)
    end
    found
end

function send(link::TCPSocket, message::Dict{String,Any})
    body = IOBuffer()
    encode(body, message)
    whole = IOBuffer()
    write(whole, "SR", VERSION, UInt32(body.size))
    write(whole, take!(body))
    write(link, take!(whole))
end

function receive(link::TCPSocket)
    _, version, low, high = read!(link, Vector{UInt16}(undef, 4))
    version == VERSION || error("steadyrl speaks another version of the protocol than this file.")
    decode(IOBuffer(read!(link, Vector{UInt8}(undef, low + Int(high) << 16))))::Dict{String,Any}
end

message(@nospecialize(pairs...)) = (made = Dict{String,Any}(); for pair in pairs; push!(made, pair); end; made)

describe(space::Box) = message("type" => "box", "low" => Wire(space.low), "high" => Wire(space.high))
describe(space::Discrete) = message("type" => "discrete", "n" => space.n, "start" => 1)
describe(space::MultiDiscrete) = message("type" => "multi_discrete", "n" => Wire(space.n), "start" => Wire(one.(space.n)))
describe(space::NamedTuple) = message("type" => "dict", "spaces" => map(describe, space))
describe(space) = error("A space must be a Box, a Discrete, a MultiDiscrete or a named tuple of them, not $space.")

layout(space::Box) = space.low
layout(space::Discrete) = fill(0)
layout(space::MultiDiscrete) = space.n

"An empty batch of values of a space."
batch(space::NamedTuple) = map(batch, space)
batch(space) = Wire(Int[0, size(layout(space))...], eltype(layout(space))[])

add!(batch::NamedTuple, space::NamedTuple, value) = foreach(key -> add!(batch[key], space[key], value[key]), keys(space))
function add!(batch::Wire, space, value)
    expected = size(layout(space))
    fits = value isa AbstractArray ? size(value) == expected : length(expected) < 2 && length(value) == prod(expected)
    fits || error("An observation of size $(size(collect(value))) does not fit its space, of size $expected.")
    append!(batch.data, value isa AbstractArray ? row_major(value) : value)
    batch.shape[1] += 1
end

pick(space::NamedTuple, batch, row) = NamedTuple(key => pick(space[key], batch[String(key)], row) for key in keys(space))
pick(::Discrete, batch::Wire, row) = batch.data[row]
function pick(space, batch::Wire, row)
    count = length(layout(space))
    column_major(batch.data[(row-1)*count+1:row*count], size(layout(space)))
end

"A list of like values becomes a vector of their type."
narrow(@nospecialize(value)) = value
narrow(values::Vector) = isempty(values) ? values : map(narrow, values)
narrow(values::Dict) = Dict{String,Any}(key => narrow(value) for (key, value) in values)

const envs = Any[]
const generators = Xoshiro[]
const spaces = Any[nothing, nothing]
const current = Ref(1)

defines(name) = isdefined(Main, name)

"Each env has a default generator of its own, so that plain rand() repeats whichever envs share its process."
function enter(env::Int)
    current[] = env
    copy!(Random.default_rng(), generators[env])
end
leave(env::Int) = copy!(generators[env], Random.default_rng())

function make(request)
    for name in (:make, :observation_space, :action_space, :reset!, :step!)
        defines(name) || error("$(ARGS[1]) must define $name. See the manual's page on simulators.")
    end
    config = Dict{Symbol,Any}(Symbol(key) => narrow(value) for (key, value) in request["config"])
    wants_index = any(method -> :env_index in Base.kwarg_decl(method), methods(Main.make))
    for (number, seed) in zip(request["numbers"].data, request["seeds"].data)
        wants_index && (config[:env_index] = number)
        push!(generators, Xoshiro(seed))
        enter(length(generators))
        push!(envs, Main.make(; config...))
    end
    spaces[1], spaces[2] = Main.observation_space(envs[1]), Main.action_space(envs[1])
    replayable = !defines(:replayable) || Main.replayable(envs[1])
    message("observation_space" => describe(spaces[1]), "action_space" => describe(spaces[2]), "replayable" => replayable)
end

function shown(count::Int)
    reply = message("observations" => batch(spaces[1]))
    defines(:action_mask) && (reply["masks"] = Wire([count, 0], Bool[]))
    reply
end

function show!(reply::Dict{String,Any}, space, env::Int, observation)
    add!(reply["observations"], space, observation)
    if haskey(reply, "masks")
        mask = Main.action_mask(envs[env])
        reply["masks"].shape[2] = length(mask)
        append!(reply["masks"].data, mask)
    end
    leave(env)
end

function reset(request)
    which, seeds = request["envs"].data::Vector{Int64}, request["seeds"].data::Vector{Int64}
    reply = shown(length(which))
    for row in eachindex(which)
        env = which[row] + 1
        generators[env] = Xoshiro(seeds[row])
        enter(env)
        show!(reply, spaces[1], env, Main.reset!(envs[env]))
    end
    reply
end

step(request) = step(request["envs"].data, request["actions"], spaces[1], spaces[2])
function step(which::Vector{Int64}, actions, observation_space, action_space)
    reply, rewards, terminated, truncated, metrics = shown(length(which)), Float64[], Bool[], Bool[], Any[]
    successes = Any[]
    for row in eachindex(which)
        env = which[row] + 1
        enter(env)
        result = Main.step!(envs[env], pick(action_space, actions, row))
        if !(result isa Union{Tuple,NamedTuple} && length(result) in (4, 5))
            error("step! must return (observation, reward, terminated, truncated), and may add the episode's metrics.")
        end
        show!(reply, observation_space, env, result[1])
        push!(rewards, result[2])
        push!(terminated, result[3])
        push!(truncated, result[4])
        info = length(result) == 5 && (terminated[end] || truncated[end]) ? result[5] : nothing
        push!(metrics, metrics_in(info))
        push!(successes, entry(info, :is_success, nothing))
    end
    reply["rewards"], reply["terminated"], reply["truncated"] = Wire(rewards), Wire(terminated), Wire(truncated)
    (true in terminated || true in truncated) && (reply["metrics"] = metrics)
    any(!isnothing, successes) && (reply["successes"] = successes)
    reply
end

"Either the metrics themselves, or an `info` that holds them."
metrics_in(info) = entry(info, :metrics, info isa Union{NamedTuple,AbstractDict} ? info : nothing)

entry(info::NamedTuple, key, default) = get(info, key, default)
entry(info::AbstractDict, key, default) = get(info, string(key), get(info, key, default))
entry(info, key, default) = default

function answer(request::Dict{String,Any})
    try
        call = request["call"]
        call == "make" && Base.include(Main, ARGS[1])
        # The user's functions are newer than this one.
        Base.invokelatest(call == "step" ? step : call == "reset" ? reset : make, request)::Dict{String,Any}
    catch failure
        message("error" => Base.invokelatest(sprint, showerror, failure, catch_backtrace()), "env" => current[] - 1)
    end
end

close_envs() = defines(:close!) && foreach(Main.close!, envs)

function serve()
    host, port = split(ENV["STEADYRL_ADDRESS"], ':')
    link = connect(IPv4(host), parse(Int, port))
    Sockets.nagle(link, false)
    send(link, message("token" => ENV["STEADYRL_TOKEN"]))
    while !eof(link)
        send(link, answer(receive(link)))
    end
    Base.invokelatest(close_envs)
end

end

using .SteadyRL
SteadyRL.serve()
