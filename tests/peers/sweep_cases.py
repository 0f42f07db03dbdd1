T=[1,8,32,128,512,2048];H=[4096,8192]
first={};second={}
for w in (2,4,8):
    a=first[w]=[];b=second[w]=[];nar=min(132//w,115//(w-1))-1
    def L(l,op,way,tm,t,h,k='',g='s'): l.append(f"{g}{w} {op} {way} {tm} {t} {h} {k}".strip())
    for h in H:
      for t in T:
        for op in ('ar','no'):
          L(a,op,'auto','p',t,h);L(a,op,'auto','b',t,h)
          ways=(['one-shot'] if t*w<=1024 else [])+['two-shot']+(['raw','pull'] if t>=32 else [])
          for way in ways:
            L(a,op,way,'p',t,h);L(b,op,way,'b',t,h)
          lam=[x for x in ways if 'shot' in x and (x=='two-shot' or t*w<=256)]
          for way in lam:
            if t<=128:
              if op=='ar':
                for blk in (32,64,128,256,512):
                  if t*h//8//blk<=2048 and (blk>=128 or t<=8): L(a,op,way,'p',t,h,f'4={blk}')
                if t>=32:
                  for blk in (256,512): L(a,op,way,'p',t,h,f'4={blk} 5={nar}')
              else:
                for c in (1,2,4,8):
                  for n in ((1,2) if t>=8 else (1,)): L(a,op,way,'p',t,h,f'7={c} 8={n}')
              if t<=8:
                for k in ('11=1','12=1','10=1'): L(a,op,way,'p',t,h,k)
              elif way=='two-shot': L(b,op,way,'p',t,h,'9=1')
            if t>=128 and way=='two-shot' and (h==4096 or t<2048):
              for c in (2,8): L(b,op,way,'p',t,h,f'6={c<<20}')
          if t>=128 and (h==4096 or t<2048):
            for way in ('raw','pull'):
              if op=='ar':
                for ch,blk in ((nar,512),(nar,256),(256//w,128),(256//w,256),(128//w,512),(512//w,128)):
                  for st in (18,19,20):
                    if t>128 or st==19: L(a,op,way,'p',t,h,f'0={ch} 1={blk} 2={(1<<st)//w//w//ch}')
              else:
                for ch in (nar,128//w,192//w,256//w,384//w,512//w):
                  for st in (18,19,20):
                    if t>128 or st==19: L(a,op,way,'p',t,h,f'0={ch} 2={(1<<st)//w//w//ch}')
    for t in T:
      for op in ('ag','rs','bc'):
        for way in ('mailbox','channels','pull'):
          L(a,op,way,'b',t,4096);L(b,op,way,'p',t,4096)
          if way!='mailbox' and t>=128:
            for ch,blk in ((nar,512),(nar,256),(256//w,128),(256//w,256),(128//w,512)):
              for st in (18,19,20,21):
                if t>128 or st==19: L(a if st in(19,20) else b,op,way,'b',t,4096,f'0={ch} 1={blk} 2={(1<<st)//w//w//ch}')
    for t in (1,128,2048):
      for op in ('ring','tree'): L(b,op,'auto','b',t,4096)
    for t in T[2:]:
      for way in ('workspace','one-shot','two-shot','two-shot-staged'): L(b,'zc',way,'p',t,4096)
out=[x for w in first for x in first[w]]
for way in ('raw','pull'):
    for k in ('','2=256','2=512','0=16 2=512','0=8 1=512 2=1024'): out.append(f'h8 ar {way} b 2048 4096 {k}'.strip())
for w in (2,4,8):
  for t in (1,32,512,2048):
    for op in ('ar','no','ag','rs','bc'): out.append(f'p{w} {op} auto p {t} 4096')
for ch in (8,16,32):
  for c in (1024,2048,4096,8192,32768):
    for way in ('raw','pull'): out.insert(len(out)-40,f'p2 ar {way} b 1600 8192 0={ch} 2={c}')
out+=[x for w in second for x in second[w]]
print('\n'.join(out))
